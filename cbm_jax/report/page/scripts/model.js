// A decision and its terms, as `models/sparse/` and `models/explaining.py` give them.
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

function scoreOf(logit, k) {
  const [excess, softness] = [logit - scored.mean[k], scored.softness?.[k]];
  const bend = softness ? softness * Math.log1p(Math.exp(-Math.abs(excess) / softness)) : 0;
  const unscaled = softness === undefined ? excess : Math.max(excess, 0) + bend;
  return scored.std[k] && unscaled / scored.std[k];
}

function replayScores(head, image, edits) {
  const settled = withRivals(edits);
  const conceptLogits = ruledOut(rowOf(scored.logits, image, concepts.names.length), settled);
  const scores = conceptLogits.map((logit, k) => {
    const [value, own] = [settled.get(concepts.names[k]), scoreOf(logit, k)];
    if (value === undefined) return own;
    return value ? Math.max(own, scored.on[k]) : Math.min(own, scored.off[k]);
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
  /** The classifier that a concept belongs to, if they do not all share the concepts. */
  homeOf: () => undefined,
  topImages: () => "The test images that score highest",
  sides: ["Off", "On"],
  question: "What if a concept were off, or on?",
  switchMeaning: "Off and On overrule the model; press again to undo.",
  notMeaning:
    "NOT marks a concept that the model takes to be absent, which can count for a class too.",
};

/** The terms of a class's logit, less those of any `rival`'s, by size.
 *
 * A group is one term, under its likeliest value.
 */
function termsOf(head, label, rival, { scoresFor, probabilityOf }) {
  const [totals, own] = [new Map(), scoresFor(label)];
  const sides = rival === undefined ? [label] : [label, rival];
  const signOf = (side) => (side === label ? 1 : -1);
  for (const side of sides) {
    const scores = scoresFor(side);
    for (const { concept, weight } of weightsOfClass(head, side)) {
      const members = membersWith(concept);
      const shown = members.length > 1 ? members[argmax(members.map(probabilityOf))] : concept;
      const { contribution = 0 } = totals.get(shown) ?? {};
      totals.set(shown, {
        concept: shown,
        score: own[shown - head.first],
        weight: sum(sides.map((each) => signOf(each) * weightOf(head, each, shown))),
        contribution: contribution + signOf(side) * scores[concept - head.first] * weight,
        probability: probabilityOf?.(shown),
      });
    }
  }
  return [...totals.values()].sort(
    (a, b) => Math.abs(b.contribution) - Math.abs(a.contribution) || a.concept - b.concept,
  );
}

/** The likeliest classes, and the terms of the logit of `label`, by default the first of them.
 *
 * With several labels, "likeliest" means highest above its threshold. A recorded decision has only
 * a few labels' first terms, and the sum of the others. With `versus`, the terms are those of the
 * gap to that class's logit.
 */
function decide(head, image, edits, label, versus) {
  if (head.recorded) {
    const { ranking, explanations, gates } = head.recorded[image];
    const explanation = explanations.find((each) => each.label === label) ?? explanations[0];
    return { ranking, predicted: head.predicted[image], ...explanation, gates };
  }
  const replayed = family.replay(head, image, edits);
  const { logits, gates, probabilityOf } = replayed;
  const margins = logits.map((logit, at) => logit - head.thresholds[at]);
  const probabilities = task.probabilities(logits.map((z, at) => calibrated(head, z, at)));
  const predicted = task.predicted(margins);
  const order = range(classes.length).sort((a, b) => margins[b] - margins[a]);
  label ??= order[0];
  const rival = versus === label ? undefined : versus;
  const gapIn = (values) => values[label] - (values[rival] ?? 0);
  const named = new Set([...order.slice(0, RANKED), ...images[image].labels, ...predicted, label]);
  return {
    ranking: order
      .filter((label) => named.has(label))
      .map((label) => ({ label, probability: probabilities[label] })),
    predicted,
    label,
    rival,
    terms: termsOf(head, label, rival, replayed),
    unlisted: 0,
    bias: gapIn(head.bias),
    logit: gapIn(logits),
    gates,
    probabilityOf,
  };
}
