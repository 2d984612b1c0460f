// A decision and its terms, as `models/sparse.py` and `models/explanation.py` give them.
// `edits` maps a concept's name to true (on) or false (off), like `values=` in Python.

const REASONS = 5;
const RANKED = 5;

const scored =
  content.scored &&
  Object.fromEntries(Object.entries(content.scored).map(([k, text]) => [k, text && unpack(text)]));

/** The first of the largest, as in NumPy. */
function argmax(values) {
  return values.reduce((best, value, i) => (value > values[best] ? i : best), 0);
}

function softmax(logits) {
  const top = logits[argmax(logits)];
  const weights = logits.map((logit) => Math.exp(logit - top));
  const total = sum(weights);
  return weights.map((weight) => weight / total);
}

function replayScores(head, image, edits) {
  const { mean, std, floor, on, off } = scored;
  const settled = withRivals(edits);
  const conceptLogits = ruledOut(rowOf(scored.logits, image, concepts.names.length), settled);
  const scores = conceptLogits.map((logit, k) => {
    const value = settled.get(concepts.names[k]);
    if (value !== undefined) return (value ? on : off)[k];
    return Math.max(std[k] && (logit - mean[k]) / std[k], floor?.[k] ?? -Infinity);
  });
  const probabilityOf = (k) => +(settled.get(concepts.names[k]) ?? sigmoid(conceptLogits[k]));
  return {
    logits: head.weights.affine(scores, head.bias),
    scoresFor: () => scores,
    probabilityOf: content.hasProbabilities ? probabilityOf : undefined,
  };
}

/** How a model whose heads read concept scores decides, and the page's words for its switches. */
const scoredFamily = {
  replay: replayScores,
  sides: ["Off", "On"],
  question: "What if a concept were off, or on?",
  switchMeaning: "Off and On overrule the model; press again to undo.",
  notMeaning:
    "NOT marks a concept that the model takes to be absent, which can count for a class too.",
};

/** The terms of a class's logit, by size. A group is one term, under its likeliest value. */
function termsOf(head, label, { scoresFor, probabilityOf }) {
  const [scores, totals] = [scoresFor(label), new Map()];
  for (const { concept, weight } of weightsOfClass(head, label)) {
    const members = membersWith(concept);
    const shown = members.length > 1 ? members[argmax(members.map(probabilityOf))] : concept;
    const { contribution = 0 } = totals.get(shown) ?? {};
    totals.set(shown, {
      concept: shown,
      score: scores[shown - head.first],
      weight: shown === concept ? weight : weightOf(head, label, shown),
      contribution: contribution + scores[concept - head.first] * weight,
      probability: probabilityOf?.(shown),
    });
  }
  return [...totals.values()].sort(
    (a, b) => Math.abs(b.contribution) - Math.abs(a.contribution) || a.concept - b.concept,
  );
}

/** The likeliest classes, and the terms of the logit of `label`, by default the first of them.
 *
 * With several labels, "likeliest" means highest above its threshold. A recorded decision has only
 * a few labels' first terms, and the sum of the others.
 */
function decide(head, image, edits, label) {
  if (head.recorded) {
    const { ranking, explanations, gates } = head.recorded[image];
    const explanation = explanations.find((each) => each.label === label) ?? explanations[0];
    return { ranking, predicted: head.predicted[image], ...explanation, gates };
  }
  const replayed = family.replay(head, image, edits);
  const { logits, gates, probabilityOf } = replayed;
  const margins = logits.map((logit, at) => logit - (head.thresholds?.[at] ?? 0));
  const [probabilities, predicted] = [task.probabilities(logits), task.predicted(margins)];
  const order = range(classes.length).sort((a, b) => margins[b] - margins[a]);
  label ??= order[0];
  const named = new Set([...order.slice(0, RANKED), ...images[image].labels, ...predicted, label]);
  return {
    ranking: order
      .filter((label) => named.has(label))
      .map((label) => ({ label, probability: probabilities[label] })),
    predicted,
    label,
    terms: termsOf(head, label, replayed),
    unlisted: 0,
    bias: head.bias[label],
    logit: logits[label],
    gates,
    probabilityOf,
  };
}
