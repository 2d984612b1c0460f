// Groups of concepts of which one holds at a time, as `models/interventions.py` sets them.

const groupsByConcept = new Map(
  content.groups.flatMap((group) => group.members.map((member) => [member, group])),
);
const groupOf = (concept) => groupsByConcept.get(concept);
const valueOf = (concept) => groupOf(concept).values[groupOf(concept).members.indexOf(concept)];

/** The concepts that make one reason together with `concept`, which is among them. */
const membersWith = (concept) => groupOf(concept)?.members ?? [concept];

const notRuledOut = ({ members }, edits) =>
  members.filter((k) => edits.get(concepts.names[k]) !== false);

/** `edits` and what follows from them: a value's rivals are off, and the last value left is on. */
function withRivals(edits) {
  const settled = new Map(edits);
  for (const group of content.groups) {
    const left = notRuledOut(group, edits);
    const chosen = left.length === 1 ? left[0] : left.find((k) => edits.get(concepts.names[k]));
    if (chosen !== undefined)
      group.members.forEach((k) => settled.set(concepts.names[k], k === chosen));
  }
  return settled;
}

/** The concept logits, with the probability of each value that is off shared among those left. */
function ruledOut(logits, settled) {
  const conditioned = Float64Array.from(logits);
  const logProbability = (k) => Math.min(logits[k], 0) - Math.log1p(Math.exp(-Math.abs(logits[k])));
  for (const group of content.groups) {
    const left = notRuledOut(group, settled);
    if (left.length === 1 || left.length === group.members.length) continue;
    for (const k of left) {
      const rivals = left.filter((other) => other !== k).map(logProbability);
      const top = Math.max(...rivals);
      conditioned[k] =
        logProbability(k) - top - Math.log(sum(rivals.map((p) => Math.exp(p - top))));
    }
  }
  return conditioned;
}

/** The groups of which these positions switch on two values, or switch off all. */
function contradictedGroups({ on = [], off = [] }) {
  return content.groups.filter(
    ({ members }) =>
      members.filter((k) => on.includes(k)).length > 1 || members.every((k) => off.includes(k)),
  );
}
