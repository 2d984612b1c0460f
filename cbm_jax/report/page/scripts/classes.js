// The classes: each one's weights, their path, and what it is taken for.

const CLASS_WEIGHTS = 30;
const PATH_CONCEPTS = 6;

function weightPath(head, label, weights) {
  const path = heads.filter((other) => other.isSparse && !other.recorded);
  if (path.length < 2 || !weights.length) return null;
  const series = weights.slice(0, PATH_CONCEPTS).map(({ concept }) => ({
    name: concepts.names[concept],
    points: path.map((step) => ({
      x: metrics.heads[step.key].lam,
      y: weightOf(step, label, concept),
    })),
  }));
  const title = "The largest weights along the regularisation path";
  const marked = metrics.heads[head.key]?.lam;
  return [
    el("h3", {}, title),
    quiet(PATH_CAPTION),
    chart({ title, x: penaltyAxis, y: {}, series, marked }),
  ];
}

function confusions(head, label) {
  const rows = head.confusions[label].map(([guess, count]) => ({
    name: classLink(guess),
    value: count,
    text: whole(count),
    kind: "mistaken",
  }));
  const wrong = content.classSizes[label] - head.right[label];
  return [
    el("h3", {}, "Most often taken for"),
    rows.length ? bars(rows, [wrong]) : quiet("No other class."),
  ];
}

function classDetail(head, label) {
  const [weights, size] = [weightsOfClass(head, label), content.classSizes[label]];
  const rows = weights
    .slice(0, CLASS_WEIGHTS)
    .map(({ concept, weight }) => ({ name: conceptLink(concept), value: weight }));
  const gallery = { href: linkTo("decisions", undefined, { class: label }), "data-key": "images" };
  return [
    heading(
      classes[label],
      " ",
      size > 0 && el("small", {}, `${task.qualityName} ${percent(task.quality(head, label))}`),
    ),
    size
      ? [
          quiet(
            `${task.tally(head, label)} ${head.phrase}. `,
            size < content.handful && "That is too few for the percentage to say much. ",
            images.some((image) => image.labels.includes(label)) &&
              el("a", gallery, "See its images"),
          ),
          task.hasRivals && confusions(head, label),
        ]
      : quiet(`The test split has no image of this ${task.noun}.`),
    el(
      "h3",
      {},
      head.recorded ? "The largest weights" : counted(weights.length, "non-zero weight"),
    ),
    quiet(
      `A concept with a positive weight speaks for the ${task.noun}, and a negative one against it.`,
    ),
    bars([...rows, biasRow(head.bias[label])]),
    weights.length > rows.length && quiet(`These are the ${rows.length} largest.`),
    weightsNote(head),
    weightPath(head, label, weights),
  ];
}

function classesView(section) {
  const rank = (head, label) => (content.classSizes[label] ? task.quality(head, label) : 2);
  return searchableView(section, {
    noun: task.noun,
    names: classes,
    orders: {
      "": ["In order", () => () => 0],
      worst: ["Least accurate", (head) => (a, b) => rank(head, a) - rank(head, b)],
    },
    aside: (head, label) =>
      content.classSizes[label] ? percent(task.quality(head, label), 0) : "untested",
    detail: classDetail,
  });
}
