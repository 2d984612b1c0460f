// The switches that overrule the model about a concept. The address holds them as `on` and `off`.

const SUGGESTIONS = 6;

/** "on" or "off"; for a gate, "open" or "shut". */
const sideName = (value) => family.sides[+value].toLowerCase();

/** By name, as concepts of one name are switched together. */
function chosenEdits() {
  const named = (positions = [], value) => positions.map((k) => [concepts.names[k], value]);
  return new Map([...named(state.off, false), ...named(state.on, true)]);
}

/** Sets a concept to true or false, or with `undefined` gives it back to the model.
 *
 * Earlier choices in its group give way if it is switched on, or if no value would be left.
 */
function setConcept(concept, value) {
  const members = membersWith(concept);
  const isLast = members.every((k) => k === concept || state.off?.includes(k));
  const cleared = value || (value === false && isLast) ? members : [concept];
  const [on, off] = withoutChoices(cleared);
  if (value !== undefined) (value ? on : off).push(concept);
  choose({ on, off });
}

/** The choices `on` and `off`, less those about concepts with the names of these. */
function withoutChoices(cleared) {
  const names = cleared.map((k) => concepts.names[k]);
  return [state.on, state.off].map((side = []) =>
    side.filter((k) => !names.includes(concepts.names[k])),
  );
}

/** A group's values, of which the reader may choose one in place of the model. */
function groupChooser({ name, members, values }, settled) {
  function onchange({ target }) {
    const [on, off] = withoutChoices(members);
    choose({ on: target.value ? [...on, +target.value] : on, off });
  }
  const option = (k, at) =>
    el("option", { value: k, selected: settled.get(concepts.names[k]) || undefined }, values[at]);
  const isSet = members.some((k) => settled.get(concepts.names[k]));
  const attributes = { "aria-label": `Set ${name}`, "data-key": `group ${members[0]}`, onchange };
  return el(
    "select",
    attributes,
    el("option", { value: "" }, isSet ? "Undo" : "Set…"),
    members.map(option),
  );
}

/** Pressing the pressed side undoes it. `where` tells two switches of one concept apart.
 *
 * A side that follows from the choices in its group is pressed too, and undoes those.
 */
function conceptSwitch(concept, { edits, settled }, where) {
  const name = concepts.names[concept];
  function press(value) {
    if (settled.get(name) !== value) return setConcept(concept, value);
    const [on, off] = withoutChoices(edits.has(name) ? [concept] : membersWith(concept));
    choose({ on, off });
  }
  const sides = [false, true].map((value) => [value, family.sides[+value]]);
  return segmented(name, sides, settled.get(name), press, `${where} ${concept}`);
}

/** The main concepts of these classes. Before those of patches come the classes' own gates. */
function suggestions(head, labels) {
  const owners = gated?.link && head.first === classes.length ? labels : [];
  const each = Math.ceil((SUGGESTIONS - owners.length) / labels.length);
  const main = labels.flatMap((label) => weightsOfClass(head, label).slice(0, each));
  return [...new Set([...owners, ...main.map(({ concept }) => concept)])];
}

/** The shortest first, so that typing a whole name always finds it. */
function closest(head, query) {
  return range(head.first + head.weights.width)
    .filter((k) => matches(concepts.names[k], query))
    .sort((a, b) => concepts.names[a].length - concepts.names[b].length);
}

function pythonCall(head, edits) {
  const inputs = { high: "", low: ", patches", dense: ', "dense"' }[head.key] ?? `, ${head.key}`;
  const pair = ([name, on]) => `${JSON.stringify(name)}: ${on ? "True" : "False"}`;
  return `model.predict(features${inputs}, values={${[...edits].map(pair).join(", ")}})`;
}

/** Those that the search finds, or else the main ones of the true class and of its chief rival.
 *
 * With several labels, they are those of the label that is explained.
 */
function offeredSwitches(shown) {
  const { head, image, decision, unedited } = shown;
  const [truth = unedited.ranking[0].label] = images[image].labels;
  const rival = unedited.ranking.find(({ label }) => label !== truth);
  const labels = !task.hasRivals ? [decision.label] : rival ? [truth, rival.label] : [truth];
  const query = state.find?.trim();
  const found = query ? closest(head, query) : suggestions(head, labels);
  const row = (k) => {
    const uses = labels
      .filter((label) => weightOf(head, label, k) !== 0)
      .map((label) => `weight ${signed(weightOf(head, label, k))} for ${classes[label]}`);
    const unused = `no weight for ${labels.map((label) => classes[label]).join(" or ")}`;
    const use = uses.join(", ") || (groupOf(k) ? "counts through its rival values" : unused);
    const detail = [
      beliefTags(shown, k, decision.probabilityOf?.(k)),
      el("span", {}, k < head.first ? "a gate of the whole image" : use),
      gateNote(shown, k, "found"),
    ];
    const name = el("span", { class: "name" }, conceptLink(k), el("small", {}, detail));
    return el("li", { "data-steady": `switch ${k}` }, name, conceptSwitch(k, shown, "found"));
  };
  return [
    el("ul", { class: "switches" }, found.slice(0, SUGGESTIONS).map(row)),
    query && !found.length && quiet("No concept matches."),
    found.length > SUGGESTIONS &&
      quiet(`The first ${SUGGESTIONS} of ${whole(found.length)} matches.`),
  ];
}

function listOfEdits({ head, edits }) {
  if (!edits.size) return quiet("No switch is set.");
  const button = (text, onclick) =>
    el("button", { class: "tag", title: "Undo", "data-key": `undo ${text}`, onclick }, text);
  const undo = ([name, on]) =>
    button(`${name}: ${sideName(on)} ×`, () => setConcept(concepts.names.indexOf(name)));
  const reset = button("Reset all", () => choose({ on: [], off: [] }));
  return [
    el("p", { class: "tags" }, [...edits].map(undo), reset),
    quiet("The same in Python:"),
    el("code", {}, pythonCall(head, edits)),
  ];
}

/** Returns the panel, and the function that draws it for a decision. */
function interventionPanel() {
  const [title, body] = [el("h3", { "data-steady": "intervene" }), el("div")];
  const search = searchBox("Find any concept", () => body.querySelector("button")?.focus());

  function drawIntervention(shown) {
    const { head, image, edits, decision } = shown;
    const kind = isServed ? "" : isRight(image, decision.predicted) ? "good" : "bad";
    const now = tag(`Now ${task.prediction(decision).filter(Boolean).join(", ")}`, kind);
    fill(title, family.question, edits.size > 0 && now);
    showValue(search, state.find);
    search.hidden = Boolean(head.recorded);
    if (head.recorded) {
      const why = `There are too many weights ${head.phrase} for the page to hold`;
      fill(body, notes([`${why}. Intervene from Python, with model.predict(…, values=…).`]));
    } else
      fill(body, offeredSwitches(shown), el("div", { "data-steady": "edits" }, listOfEdits(shown)));
  }
  return [el("div", { class: "intervention" }, title, search, body), drawIntervention];
}
