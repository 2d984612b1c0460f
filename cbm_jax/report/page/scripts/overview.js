// The overview's charts. Its tables are in the template.

const PATH_CAPTION =
  "λ is the penalty on the weights in training. The weaker it is, the more concepts a class uses.";

const card = (title, ...body) => el("div", { class: "card" }, el("h2", {}, title), body);
const chartCard = (description, caption) =>
  card(description.title, chart(description), quiet(caption));

const scoreAt = (results, key) => results?.by_classifier[key]?.[content.task.score];

const ORDERS = {
  influential: "most influential first",
  uncertain: "most uncertain first",
  random: "random order",
};

function denseLevels() {
  return [
    { name: "dense probe", y: metrics.baselines?.probe[content.task.score], kind: "level" },
    { name: "its own dense head", y: scoreAt(metrics, "dense"), kind: "level own" },
  ].filter(({ y }) => y !== undefined);
}

function accuracyByNec(head) {
  const ticks = heads.filter((each) => each.isSparse).map((each) => +each.key);
  const curve = (name, results) => ({
    name,
    points: ticks.map((x) => ({ x, y: scoreAt(results, x) })).filter(({ y }) => y !== undefined),
  });
  const series = [curve(metrics.method, metrics)];
  if (metrics.baselines) series.push(curve("random concepts", metrics.baselines.random));
  const description = {
    title: `Test ${task.score.name} against the number of concepts`,
    x: { title: `Concepts per ${task.noun} (NEC)`, ticks },
    y: task.score.axis(),
    series,
    levels: denseLevels(),
    marked: head.isSparse && +head.key,
  };
  const caption =
    "With enough concepts even noise classifies well. So good concepts show in the gap above " +
    "random ones where few are allowed, on the left.";
  return chartCard(description, metrics.baselines ? caption : "On the test images.");
}

/** Stands in for a chart of one head alone, while another is chosen. */
function measuredElsewhere(title, head) {
  const where = head?.phrase ?? "for a head that the model lacks";
  return card(title, quiet(`This was measured only ${where}.`));
}

/** What `cbm correct` measured: by taking corrections as evidence, and by overwriting concepts. */
function correctionCurves(head, { nec, corrected, counted, overwriting, as_evidence }) {
  const measured = headOf(String(nec ?? content.main));
  if (measured !== head) return measuredElsewhere("Accuracy as concepts are corrected", measured);
  const unit = counted === "groups" ? "Attributes" : "Concepts";
  const x = { title: `${unit} corrected in each image`, ticks: corrected, ranked: true };
  const curves = (title, byOrder, caption) => {
    const series = Object.entries(ORDERS).map(([order, name]) => ({
      name,
      points: byOrder[order].map((y, at) => ({ x: corrected[at], y })),
    }));
    const heights = Object.values({ overwriting, as_evidence }).flatMap((all) =>
      Object.values(all ?? {}),
    );
    return chartCard({ title, x, y: { ...shareAxis, covers: heights.flat() }, series }, caption);
  };
  return [
    as_evidence &&
      curves(
        `Accuracy as concepts are corrected, ${head.phrase}`,
        as_evidence,
        "Each test image's true labels are told to the model, one after another. It keeps its own " +
          "scores, and a correction moves each class by how often people say the same of it.",
      ),
    curves(
      `Accuracy as scores are overwritten, ${head.phrase}`,
      overwriting,
      "Each concept's score is set by its true label. A curve falls if the labels are noisy, or " +
        "if the model reads more into a concept than its name says.",
    ),
  ];
}

function reliability({ confidence, accuracy, count, error }, head) {
  const points = confidence.map((x, at) => ({ x, y: accuracy[at], text: whole(count[at]) }));
  const description = {
    title: `Do the probabilities mean what they say, ${head.phrase}?`,
    x: { ...shareAxis, title: "The model's probability" },
    y: shareAxis,
    series: [
      { name: "came true, with the number of decisions", points },
      { name: "perfectly calibrated", points: [0, 1].map((x) => ({ x, y: x })) },
    ],
  };
  const caption = `The calibration error, the mean gap between the lines, is ${error.toFixed(3)}.`;
  return chartCard(description, caption);
}

function regularisationPath(head) {
  const points = Object.entries(metrics.heads).map(([nec, { lam, source_nec }]) => ({
    x: lam,
    y: source_nec,
    text: task.score.text(scoreAt(metrics, nec)),
  }));
  const description = {
    title: "Regularisation path",
    x: penaltyAxis,
    y: {},
    series: [{ name: `concepts per ${task.noun}, with the test ${task.score.name} there`, points }],
    marked: metrics.heads[head.key]?.lam,
  };
  return points.length > 1 && chartCard(description, PATH_CAPTION);
}

function sparsitySearch(head, { level, tried, wanted }) {
  const title = "Accuracy against the share of open gates";
  if (level !== head.key) return measuredElsewhere(title, headOf(level));
  const points = tried.map(({ active, accuracy }) => ({ x: active, y: accuracy }));
  const description = {
    title,
    x: { ...shareAxis, title: "Open gates, with the share asked for" },
    y: shareAxis,
    series: [{ name: "validation", points: points.sort((a, b) => a.x - b.x) }],
    marked: wanted,
  };
  return chartCard(description, "Each point is one training, with another penalty on open gates.");
}

function weakestClasses(head) {
  const rows = classes
    .map((_, label) => ({ label, value: task.quality(head, label) }))
    .filter((row) => !Number.isNaN(row.value))
    .sort((a, b) => a.value - b.value)
    .slice(0, 6)
    .map(({ label, value }) => ({
      name: classLink(label),
      detail: task.tally(head, label),
      value,
      text: percent(value, 0),
    }));
  return card(
    `The ${task.nouns} with the lowest ${task.qualityName} ${head.phrase}`,
    bars(rows, [1]),
  );
}

function mostUsedConcepts(head) {
  const { size } = usage(head);
  const rows = range(size.length)
    .filter((k) => size[k] > 0)
    .sort((a, b) => size[b] - size[a])
    .slice(0, 6)
    .map((k) => ({ name: conceptLink(k), value: size[k], text: size[k].toFixed(2) }));
  const caption = quiet(`The sizes of a concept's weights, summed over the ${task.nouns}.`);
  return card(
    `Concepts with the most weight ${head.phrase}`,
    bars(rows),
    caption,
    weightsNote(head),
  );
}

function overviewView() {
  return (head) =>
    fill(
      document.getElementById("charts"),
      metrics.heads && accuracyByNec(head),
      content.corrections && correctionCurves(head, content.corrections),
      metrics.heads && regularisationPath(head),
      reliability(content.reliability[head.key], head),
      mostUsedConcepts(head),
      weakestClasses(head),
      metrics.search && sparsitySearch(head, metrics.search),
    );
}
