// A gated model's draws, as `models/gated/inference.py` and `nn/discovery.py` make them.

const SHUT = 1e-3; // gates that are probabilities never quite reach 0

const gated = content.gated && {
  ...content.gated,
  owners: content.gated.owners && new Matrix(content.gated.owners),
  levels: Object.fromEntries(
    Object.entries(content.gated.levels).map(([key, { patches, bars, scores, gates }]) => [
      key,
      { patches, bars: unpack(bars), scores: unpack(scores), gates: unpack(gates) },
    ]),
  ),
};

/** One level's scores, and each draw's indicators before any link. Both are patches × concepts. */
function readLevel(head, image, edits) {
  const { patches, bars, scores, gates } = gated.levels[head.key];
  const { width } = head.weights;
  const size = patches * width;
  const logits = rowOf(gates, image, size).map((logit, i) => {
    const value = edits.get(concepts.names[head.first + (i % width)]);
    return value === undefined ? logit : (value ? 1 : -1) * gated.certain;
  });
  const draws = range(bars.length / size).map((draw) =>
    logits.map((logit, i) => (gated.softCutoff ? sigmoid(logit) : logit > bars[draw * size + i])),
  );
  return { head, patches, width, scores: rowOf(scores, image, size), draws };
}

/** How far each attribute is let through, given the whole image's indicators. */
function linked(high) {
  const { owners, link } = gated;
  const [totals, counts] = [0, 1].map(() => new Float64Array(owners.width));
  high.forEach((indicator, owner) => {
    const [attributes, values] = owners.row(owner);
    attributes.forEach((attribute, i) => {
      totals[attribute] += indicator * values[i];
      counts[attribute] += values[i];
    });
  });
  if (link === "or") return totals.map((total) => Math.min(total, 1));
  if (link === "classes") return totals.map((total) => total / owners.height);
  const active = sum(high);
  return totals.map((total, k) => total / Math.max(link === "owners" ? counts[k] : active, 1));
}

/** In how many draws a gate is open. `cell` counts through the level's patches × concepts. */
const timesOpen = ({ draws }, cell) =>
  draws.filter((draw) => draw[cell] > (gated.softCutoff ?? 0)).length;

/** For each patch, the concepts that are open in most draws, the most similar first. */
function activeNames(level) {
  const { head, patches, width, scores, draws } = level;
  return range(patches).map((patch) => {
    const own = rowOf(scores, patch, width);
    const names = range(width)
      .filter((k) => timesOpen(level, patch * width + k) > draws.length / 2)
      .sort((a, b) => own[b] - own[a])
      .map((k) => (own[k] < 0 ? "NOT " : "") + concepts.names[head.first + k]);
    return { names, count: names.length };
  });
}

/** One draw's logits. For any class, also the scores that it read: pooled, and by patch. */
function pool({ head, patches, width, scores }, indicators) {
  const passed = Float64Array.from(scores, (score, i) => score * indicators[i]);
  const inputs = range(patches).map((patch) => rowOf(passed, patch, width));
  if (gated.pool === "mean") {
    const input = meanOf(inputs);
    const logits = head.weights.affine(input, head.bias);
    return { logits, inputFor: () => input, patchesFor: () => inputs };
  }
  const byPatch = inputs.map((input) => head.weights.affine(input, head.bias));
  const best = classes.map((_, label) => argmax(byPatch.map((logits) => logits[label])));
  return {
    logits: Float64Array.from(best, (patch, label) => byPatch[patch][label]),
    inputFor: (label) => inputs[best[label]],
    patchesFor: (label) => inputs.map((input, patch) => patch === best[label] && input),
  };
}

function meanOf(vectors) {
  return vectors[0].map((_, i) => sum(vectors.map((vector) => vector[i])) / vectors.length);
}

/** The patch that gave most of a concept's score for a class, over all draws, if it has a score. */
function strongestPatch({ head, patches }, draws, label, concept) {
  const read = draws.map((draw) => draw.patchesFor(label));
  const parts = range(patches).map((patch) =>
    sum(read.map((inputs) => (inputs[patch] ? inputs[patch][concept - head.first] : 0))),
  );
  const sign = Math.sign(sum(parts));
  return sign ? argmax(parts.map((part) => sign * part)) : undefined;
}

/** Says how open a concept's gate is in `patch`, or by default wherever it is most so. */
function openness(level, concept, patch) {
  const { head, patches, width, draws } = level;
  const within = patch === undefined ? range(patches) : [patch];
  const cells = within.map((at) => at * width + concept - head.first);
  if (gated.softCutoff)
    return `gate ${percent(Math.max(...cells.map((i) => draws[0][i])), 0)} open`;
  const times = Math.max(...cells.map((cell) => timesOpen(level, cell)));
  if (draws.length > 1) return `open in ${times} of ${draws.length} draws`;
  return times ? "gate open" : "gate shut";
}

function replayGates(head, image, edits) {
  const [high, low] = ["high", "low"].map(
    (key) => key in gated.levels && readLevel(headOf(key), image, edits),
  );
  const level = head.key === "low" ? low : high;
  const links = level === low && gated.owners ? high.draws.map(linked) : null;
  if (links) {
    low.draws = low.draws.map((indicators, draw) =>
      indicators.map((indicator, i) => indicator * links[draw][i % low.width]),
    );
  }
  /** The whole image's concepts that have an attribute, if none of them ever lets it through. */
  function shutOwnersOf(concept) {
    const attribute = concept - head.first;
    if (!links || attribute < 0 || links.some((through) => through[attribute] > SHUT)) return null;
    return range(high.width).filter((owner) => gated.owners.at(owner, attribute) !== 0);
  }
  const draws = level.draws.map((indicators) => pool(level, indicators));
  const logits = meanOf(draws.map((draw) => draw.logits));
  const best = argmax(logits);
  const others = draws.filter((draw) => argmax(draw.logits) !== best).length;
  return {
    logits,
    scoresFor: (label) => meanOf(draws.map((draw) => draw.inputFor(label))),
    gates: {
      uncertainty: draws.length > 1 ? others / draws.length : null,
      image: high && activeNames(high)[0],
      patches: level === low ? activeNames(low) : [],
      shutOwnersOf,
      openness: (k, patch) => openness(k < head.first ? high : level, k, patch),
      patchOf: (label, k) => (level === low ? strongestPatch(low, draws, label, k) : undefined),
    },
  };
}

const gatedFamily = {
  replay: replayGates,
  homeOf: levelOf,
  topImages: (level) => `Most similar test ${level.key === "low" ? "patches" : "images"}`,
  sides: ["Shut", "Open"],
  question: "What if a gate were shut, or open?",
  switchMeaning:
    "Shut and Open overrule a gate, and leave the similarity as it is; press again to undo.",
  notMeaning: "NOT marks a similarity below the average, which can count for a class too.",
};

const family = gated || "levels" in metrics ? gatedFamily : scoredFamily;
