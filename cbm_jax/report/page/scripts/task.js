// What differs between a model that gives an image one class, and one that gives it several labels.
// Both give lists of classes: the true `images[at].labels`, and `head.predicted[at]`.

const namesOf = (labels) => labels.map((label) => classes[label]).join(", ") || "no label";

/** The true classes that `predicted` lacks, and those in it that are known to be false. */
function mistakes(image, predicted) {
  const { labels, unknown } = images[image];
  return {
    missed: labels.filter((label) => !predicted.includes(label)),
    falseAlarms: predicted.filter((label) => !labels.includes(label) && !unknown.includes(label)),
  };
}

/** About `label` alone, if an image has several and one is given. */
function isRight(image, predicted, label) {
  const wrong = Object.values(mistakes(image, predicted)).flat();
  return !task.hasRivals && label !== undefined ? !wrong.includes(label) : wrong.length === 0;
}

const oneClass = {
  noun: "class",
  nouns: "classes",
  filterName: "True class",
  hasRivals: true,
  score: { name: "accuracy", axis: () => shareAxis, text: (y) => percent(y, 0) },
  logitMeaning: () => "the total; the highest wins",
  prediction: ({ predicted, ranking }) => [namesOf(predicted), percent(ranking[0].probability)],
  isProminent: (decision, label) => label === decision.label,
  probabilities: (logits) => softmax(logits),
  predicted: (margins) => [argmax(margins)],
  concerns: (head, image, label) => images[image].labels.includes(label),
  verdict: (image) => `it is ${namesOf(images[image].labels)}`,
  mistakeText: (image, predicted) => `taken for ${namesOf(predicted)}`,
  remark: ({ image }, label) => images[image].labels.includes(label) && "true class",
  labelToExplain: () => undefined,

  /** Beside the title of the reasons: the way to the winner's, or to why it beat its chief rival. */
  besideReasons({ head, image, decision: { ranking, label, rival } }) {
    const [{ label: winner }, [truth]] = [ranking[0], images[image].labels];
    const other = winner === truth || isServed ? ranking[1].label : truth;
    const explain = (versus) => () => choose({ why: winner, versus });
    return label !== winner || rival !== undefined
      ? plainButton("winner", `Why ${classes[winner]}?`, explain())
      : !head.recorded && plainButton("versus", `Why not ${classes[other]}?`, explain(other));
  },
  /** NaN for a class with no test image. */
  quality: (head, label) => head.right[label] / content.classSizes[label],
  qualityName: "accuracy",
  tally: (head, label) =>
    `${whole(head.right[label])} of ${counted(content.classSizes[label], "test image")} right`,
};

function mistakenLabels(image, predicted) {
  const { missed, falseAlarms } = mistakes(image, predicted);
  const parts = [
    missed.length > 0 && `missed ${namesOf(missed)}`,
    falseAlarms.length > 0 && `false alarm for ${namesOf(falseAlarms)}`,
  ];
  return parts.filter(Boolean).join("; ");
}

/** What became of one of several labels: the words for it, and the kind of their tag. */
function labelOutcome(image, predicted, label) {
  const { labels, unknown } = images[image];
  const isPredicted = predicted.includes(label);
  if (unknown.includes(label)) return ["truth unknown"];
  if (labels.includes(label)) return isPredicted ? ["rightly found", "good"] : ["missed", "bad"];
  return isPredicted ? ["false alarm", "bad"] : ["rightly left out", "good"];
}

const severalLabels = {
  noun: "label",
  nouns: "labels",
  filterName: "True or predicted label",
  logitMeaning: (head, label) => `the total; it must pass ${signed(head.thresholds[label])}`,
  hasRivals: false,
  score: { name: "AUROC", axis: () => ({ most: 1 }), text: (y) => y.toFixed(2) },
  prediction: ({ predicted }) => [namesOf(predicted), ""],
  isProminent: (decision, label) => decision.predicted.includes(label),
  probabilities: (logits) => logits.map(sigmoid),
  predicted: (margins) => range(margins.length).filter((label) => margins[label] > 0),
  concerns: (head, image, label) =>
    !images[image].unknown.includes(label) &&
    [...images[image].labels, ...head.predicted[image]].includes(label),

  verdict: mistakenLabels,
  mistakeText: mistakenLabels,

  remark({ head, image, decision }, label) {
    const [text] = labelOutcome(image, decision.predicted, label);
    return `${text}; threshold ${percent(sigmoid(calibrated(head, head.thresholds[label], label)))}`;
  },

  /** The one that the gallery is filtered by, or else the first that the model got wrong. */
  labelToExplain(head, image) {
    const { missed, falseAlarms } = mistakes(image, head.predicted[image]);
    return state.class ?? missed[0] ?? falseAlarms[0];
  },

  besideReasons: ({ image, decision }) =>
    tag(...labelOutcome(image, decision.predicted, decision.label)),

  quality(head, label) {
    const [size, found] = [content.classSizes[label], head.right[label]];
    return size ? (2 * found) / (size + found + head.falseAlarms[label]) : NaN;
  },
  qualityName: "F1",
  tally: (head, label) =>
    `${whole(head.right[label])} of ${counted(content.classSizes[label], "test image")} found, ` +
    `with ${counted(head.falseAlarms[label], "false alarm")}`,
};

const task = [oneClass, severalLabels].find(({ noun }) => noun === content.task.noun);
