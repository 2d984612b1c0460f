// The terms of one class's logit, each with what is known of its concept in this image.

const MOST_OPENED = 200;
const QUALIFIERS = {
  "NOT ": family.notMeaning,
  "hint of ": "A “hint” is probably absent, and still counts for a little.",
  "fainter than usual: ": "“Fainter” is probably present, but scores below the average image.",
};

/** Stays the same when a group's term comes to stand under another of its values. */
const keyOf = ({ concept }) => membersWith(concept)[0];

/** What goes before a concept's name, by the rule of `Reason.text` in Python. */
function qualifierOf({ concept, score, probability = null }) {
  if (groupOf(concept)) return "";
  if (probability === null) return score < 0 ? "NOT " : "";
  const isCertain = probability === 0 || probability === 1;
  if (probability >= 0.5) return score >= 0 || isCertain ? "" : "fainter than usual: ";
  return score <= 0 || isCertain ? "NOT " : "hint of ";
}

/** The terms that are listed, and those of the remainder.
 *
 * Both are in the order that they had before any switch was pressed, so that no row ever moves.
 * A concept that was set is never hidden in a closed remainder.
 */
function splitTerms({ decision, unedited, settled }) {
  const now = new Map(decision.terms.map((term) => [keyOf(term), term]));
  const count = unedited.terms
    .slice(0, REASONS)
    .filter((t) => !isNegligible(t.contribution)).length;
  const ordered = unedited.terms.map((term) => now.get(keyOf(term)));
  const isSet = ({ concept }) => membersWith(concept).some((k) => settled.has(concepts.names[k]));
  const isListed = (term, at) => at < count || (isSet(term) && !isOpen("remainder"));
  return [ordered.filter(isListed), ordered.filter((term, at) => !isListed(term, at))];
}

/** Whether the concept is true of the image. For a value of a group, which value is. */
function truthText(image, concept) {
  const value = groupOf(concept)?.members.find((k) => truthOf(image, k));
  if (value !== undefined) return `truly ${valueOf(value)}`;
  return truthOf(image, concept) ? "truly present" : "truly absent";
}

/** The tag of a concept that the reader has set, or that follows from the choices in its group. */
function settingTag({ edits, settled }, name) {
  if (edits.has(name)) return tag(`set ${sideName(edits.get(name))}`);
  return tag(settled.get(name) ? "on, as its rivals are off" : "off, as a rival is on");
}

/** What the model believes of a concept, or what the reader has set, and what is true.
 *
 * A gate is no belief, so the truth can neither agree nor disagree with it.
 */
function beliefTags(shown, concept, probability, patch) {
  const { image, decision, settled } = shown;
  const [name, truth] = [concepts.names[concept], truthOf(image, concept)];
  const hasProbability = typeof probability === "number";
  const opinion = hasProbability
    ? `${percent(probability, 0)} likely`
    : decision.gates?.openness?.(concept, patch);
  const isLikeliest = groupOf(concept) && decision.terms.some((term) => term.concept === concept);
  const isBelieved = settled.get(name) ?? (isLikeliest || probability >= 0.5);
  const hasBelief = !decision.gates && (hasProbability || settled.has(name));
  const agreement = isBelieved === truth ? "good" : "bad";
  return [
    settled.has(name) ? settingTag(shown, name) : opinion && tag(opinion),
    isRare(concept) && tag(`learnt from ${counted(positives[concept], "image")}`, "bad"),
    truth !== undefined && tag(truthText(image, concept), hasBelief ? agreement : ""),
  ];
}

const numberMark = (number) => el("span", { class: "pin" }, number);

/** Whether a reason's number is shown in a patch's box, or at a point of the picture. */
function isMarked({ image, decision }, term) {
  const hasPoint = placeOf(image, term.concept).point && images[image].row in content.pictures;
  return hasPoint || patchOf(decision, term) !== undefined;
}

function termRow(shown, term, number) {
  const { head, image, decision, settled } = shown;
  const { concept, score, weight, contribution, probability } = term;
  const [group, qualifier] = [groupOf(concept), qualifierOf(term)];
  const { cause } = placeOf(image, concept);
  const mark = number && isMarked(shown, term) && numberMark(number);
  const name = group
    ? link("concepts", concept, `${group.name}: ${valueOf(concept)}`)
    : conceptLink(concept);
  const product = `score ${signed(score)} × weight ${signed(weight)}`;
  return {
    name: [mark, qualifier && el("b", { class: "not" }, qualifier), name],
    detail: [
      beliefTags(shown, concept, probability, patchOf(decision, term)),
      el("span", {}, group ? `the sum over its ${group.members.length} values` : product),
      number && cause && noPoint(cause),
      gateNote(shown, concept, "reason"),
    ],
    value: contribution,
    control:
      !head.recorded &&
      (group ? groupChooser(group, settled) : conceptSwitch(concept, shown, "reason")),
    kind: number ? "reason" : "reason opened",
    key: `term ${keyOf(term)}`,
  };
}

const noPoint = (cause) => el("span", { class: "no-point" }, `No point: ${cause}.`);

/** What the numbers beside the reasons mean, and why a located model shows none. */
function placeSentences(shown, listed) {
  const { image, decision } = shown;
  const isAnyMarked = listed.some((term) => isMarked(shown, term));
  if (decision.gates)
    return [isAnyMarked && "A number marks the patch that gave most of the score."];
  if (!places) return [];
  return [
    isAnyMarked && "A number, or the line from it, shows where the model looked for the concept.",
    listed.some((term) => placeOf(image, term.concept).cause) &&
      "Concepts of one part, such as “red wings” and “black wings”, share a map of where the " +
        "model looks. There is a point if it sees one of them, and the map has a clear peak.",
    !(images[image].row in content.pictures) && "Without the picture, no point can be shown.",
  ];
}

function reasonsKey(shown, listed) {
  const [used, canSwitch] = [listed.map(qualifierOf), !shown.head.recorded];
  const inGroups = listed.filter((term) => groupOf(term.concept)).length;
  const less = shown.decision.rival === undefined ? "" : ", less that for the other";
  const sentences = [
    `Each bar is a concept's score times its weight for this ${task.noun}${less}.`,
    content.scoreMeaning,
    ...Object.keys(QUALIFIERS).map((word) => used.includes(word) && QUALIFIERS[word]),
    canSwitch && inGroups < listed.length && family.switchMeaning,
    canSwitch && inGroups > 0 && "Setting a value switches its rivals off.",
    "The terms are rounded, so they may miss their total by a few hundredths.",
  ];
  return [sentences, placeSentences(shown, listed)]
    .map((paragraph) => paragraph.filter(Boolean).join(" "))
    .map((text) => text && quiet(text));
}

function residualRow(value) {
  return { name: "residual", detail: "what passes through no score", value, kind: "minor" };
}

function biasRow(value) {
  return { name: "bias", detail: `where this ${task.noun} starts from`, value, kind: "minor" };
}

/** `shown` has the head, the image, the edits as given and as settled among rivals, and the
 * decision with and without them.
 */
function reasonsOf(shown, listed, others) {
  const { head, decision } = shown;
  const { label, rival } = decision;
  const canOpen = others.length > 0 && !head.recorded;
  const opened = canOpen && isOpen("remainder") ? others.slice(0, MOST_OPENED) : [];
  const remainder = {
    name: canOpen ? opener("remainder", "remainder") : "remainder",
    detail: head.recorded ? "all other concepts" : counted(others.length, "other concept"),
    value: decision.unlisted + sum(others.map((term) => term.contribution)),
    kind: "minor",
  };
  if (opened.length && opened.length < others.length) remainder.detail += `, ${MOST_OPENED} shown`;
  const rows = [
    ...listed.map((term, at) => termRow(shown, term, at + 1)),
    ...(others.length || head.recorded ? [remainder] : []),
    ...opened.map((term) => termRow(shown, term)),
    ...(decision.residual ? [residualRow(decision.residual)] : []),
    biasRow(decision.bias),
    {
      name: rival === undefined ? "logit" : "gap",
      detail: rival === undefined ? task.logitMeaning(head, label) : "between the two logits",
      value: decision.logit,
      kind: "total",
    },
  ];
  const question = decision.predicted.includes(label) ? "Why " : "Why not ";
  const instead = rival !== undefined && [" rather than ", classLink(rival)];
  const kind = head.recorded ? "" : "switched";
  return [
    el(
      "h3",
      { "data-steady": "why" },
      el("span", {}, question, classLink(label), instead),
      task.besideReasons(shown),
    ),
    el("div", { id: "reasons", class: kind, "data-steady": "reasons" }, bars(rows)),
    reasonsKey(shown, listed),
  ];
}
