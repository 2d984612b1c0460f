// The concepts: a searchable list, and each one's images, measures and classes.

const USERS = 12;
const VERDICT_TAGS = { concept: "good", "class detector": "bad", "no signal": "bad" };

const VERDICTS = {
  concept: "it tells images of one class apart, as a concept should",
  "class detector": "it follows the class, and not what the image shows",
  "no signal": "it follows neither its labels nor the class",
  undecided: "the labels are too few or too uniform to judge it by",
};

/** A box, or a point. Their coordinates are fractions of the picture's width and height. */
function boxOrPoint(corners) {
  const [x, y] = corners.map((share) => percent(share));
  if (corners.length === 2) return el("span", { class: "point", style: `left: ${x}; top: ${y}` });
  return el("span", { class: "box", style: placed(corners) });
}

/** Each hit is a row, its classes, its score, its boxes, and why it has no point if it might. */
function strip(title, hits) {
  const figure = ([row, labels, score, boxes, cause]) => {
    const shown = picture(row, namesOf(labels), boxes.map(boxOrPoint));
    const at = images.findIndex((image) => image.row === row);
    const choices = lastVisits.decisions?.item === at ? lastVisits.decisions : {};
    const href = addressOf({ ...choices, section: "decisions", item: at, head: state.head });
    const name = row in content.pictures && el("span", {}, namesOf(labels));
    return el(
      "figure",
      {},
      at < 0 ? shown : el("a", { href, "data-key": `to image ${at}` }, shown),
      el("figcaption", {}, el("b", {}, score.toFixed(2)), name, cause && noPoint(cause)),
    );
  };
  return hits?.length > 0 && [el("h3", {}, title), el("div", { class: "strip" }, hits.map(figure))];
}

function conceptDetail(head, k) {
  const [verdict, examples] = [concepts.verdicts[k], concepts.examples[k]];
  const level = family.homeOf(k);
  head = level || head;
  const measure = ({ title, meaning, digits, values }) =>
    el(
      "div",
      {},
      el("dt", {}, title, meaning && el("small", {}, meaning)),
      el("dd", {}, values[k]?.toFixed(digits) ?? "not measurable"),
    );
  const users = classes
    .map((_, label) => ({ label, value: weightOf(head, label, k) }))
    .filter(({ value }) => value !== 0)
    .sort((a, b) => Math.abs(b.value) - Math.abs(a.value));
  const rows = users.slice(0, USERS).map(({ label, value }) => ({ name: classLink(label), value }));
  return [
    heading(concepts.names[k]),
    el(
      "p",
      { class: "tags" },
      level && tag(`Seen in the ${level.title.toLowerCase()}`),
      groupOf(k) && tag(`One of ${groupOf(k).members.length} values of ${groupOf(k).name}`),
      isRare(k) && tag(`Learnt from only ${counted(positives[k], "image")}`, "bad"),
      verdict && tag(`Audit: ${VERDICTS[verdict]}`, VERDICT_TAGS[verdict]),
    ),
    strip(family.topImages(level), examples?.top),
    strip("The detector's most confident boxes", examples?.detected),
    el(
      "h3",
      {},
      `${head.recorded ? "Used most by" : "Used by"} ${counted(users.length, task.noun, task.nouns)} ${head.phrase}`,
    ),
    bars(rows),
    users.length > USERS && quiet(`These are the ${USERS} largest weights.`),
    weightsNote(head),
    concepts.measures.length > 0 && [
      el("h3", {}, "Measures"),
      el("dl", { class: "facts" }, concepts.measures.map(measure)),
    ],
  ];
}

function conceptsView(section) {
  const auc = measureOf("true_auc") ?? measureOf("val_auc");
  const byWeight = (head) => (a, b) => usage(head).size[b] - usage(head).size[a];
  const orders = {
    "": ["Most weight", byWeight],
    name: ["By name", () => (a, b) => concepts.names[a].localeCompare(concepts.names[b])],
    ...(auc && {
      best: ["Highest AUC", () => (a, b) => (auc[b] ?? -1) - (auc[a] ?? -1)],
      worst: ["Lowest AUC", () => (a, b) => (auc[a] ?? 2) - (auc[b] ?? 2)],
    }),
  };

  function aside(head, k) {
    if (auc && ["best", "worst"].includes(state.order)) return auc[k]?.toFixed(3) ?? "none";
    if (family.homeOf(k)) return family.homeOf(k).title.toLowerCase();
    const users = usage(head).count[k];
    return users ? counted(users, task.noun, task.nouns) : "unused";
  }
  return searchableView(section, {
    noun: "concept",
    names: concepts.names,
    orders,
    aside,
    detail: conceptDetail,
    remarks: notes([...concepts.notes, ...content.pictureNotes]),
  });
}
