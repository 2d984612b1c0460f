// The switches that intervene on a decision. They change `edits`, then call `redraw`.

const SUGGESTIONS = 6;

/** Pressing the pressed side gives the concept back to the model. */
function conceptSwitch(concept, edits, redraw) {
  const name = concepts.names[concept];
  const choose = (value) => {
    if (edits.get(name) === value) edits.delete(name);
    else edits.set(name, value);
    redraw();
  };
  return segmented(
    name,
    [
      [false, "Off"],
      [true, "On"],
    ],
    edits.get(name),
    choose,
  );
}

/** The main concepts of these classes. Before a patch level come the classes' own gates. */
function suggestions(head, labels) {
  const owners = head.first > 0 ? labels : [];
  const each = Math.ceil((SUGGESTIONS - owners.length) / labels.length);
  const own = labels.flatMap((label) => weightsOfClass(head, label).slice(0, each));
  return [...new Set([...owners, ...own.map(({ concept }) => concept)])];
}

/** The shortest first, so that typing a whole name always finds it. */
function closest(head, query) {
  return range(head.first + head.weights.width)
    .filter((k) => matches(concepts.names[k], query))
    .sort((a, b) => concepts.names[a].length - concepts.names[b].length);
}

function pythonCall(head, edits) {
  const inputs = { high: "", low: ", patches", dense: ', "dense"' }[head.key] ?? `, ${head.key}`;
  const pairs = [...edits].map(([name, on]) => `${JSON.stringify(name)}: ${on ? "True" : "False"}`);
  return `model.predict(features${inputs}, values={${pairs.join(", ")}})`;
}

/** Returns the panel, and the function that draws it for a decision. */
function interventionPanel(edits, redraw) {
  const [title, switches, changes] = [el("h3"), el("div"), el("div")];
  const search = searchBox("Find any concept", redraw);

  function drawSwitches(head, labels) {
    const query = search.value.trim();
    const found = query ? closest(head, query) : suggestions(head, labels);
    const row = (k) => {
      const weights = labels.map((label) => [classes[label], weightOf(head, label, k)]);
      const uses = weights
        .filter(([, w]) => w !== 0)
        .map(([name, w]) => `${signed(w)} for ${name}`);
      const detail = k < head.first ? "a gate of the whole image" : uses.join(", ");
      const name = el("span", { class: "name" }, conceptLink(k), el("small", {}, detail));
      return el("li", {}, name, conceptSwitch(k, edits, redraw));
    };
    const count = `The first ${SUGGESTIONS} of ${whole(found.length)} matches.`;
    fill(
      switches,
      el("ul", { class: "switches" }, found.slice(0, SUGGESTIONS).map(row)),
      query && !found.length && quiet("No concept matches."),
      found.length > SUGGESTIONS && quiet(count),
    );
  }

  function drawChanges(head) {
    const undoing = (text, names) => {
      const undo = () => {
        names.forEach((name) => edits.delete(name));
        title.focus({ preventScroll: true });
        redraw();
      };
      return el("button", { class: "tag", title: "Undo", onclick: undo }, text);
    };
    const chips = [...edits].map(([name, on]) =>
      undoing(`${name}: ${on ? "on" : "off"} ×`, [name]),
    );
    const tags = el("p", { class: "tags" }, chips, undoing("Reset all", [...edits.keys()]));
    fill(changes, edits.size > 0 && [tags, el("code", {}, pythonCall(head, edits))]);
  }

  function draw(head, truth, { ranking }) {
    const [{ label, probability }] = ranking;
    const kind = label === truth ? "tag good" : "tag bad";
    const now = el("span", { class: kind }, `Now ${classes[label]}, ${percent(probability)}`);
    fill(title, "Intervene", edits.size > 0 && !head.recorded && now);
    search.hidden = changes.hidden = Boolean(head.recorded);
    if (head.recorded) {
      const why = `There are too many weights ${atHead(head)} for the page to hold`;
      fill(switches, notes([`${why}. Intervene from Python, with model.predict(…, values=…).`]));
      return;
    }
    const rival = ranking.find((own) => own.label !== truth);
    drawSwitches(head, rival ? [truth, rival.label] : [truth]);
    drawChanges(head);
  }

  title.tabIndex = -1;
  return [el("div", { class: "intervention" }, title, search, switches, changes), draw];
}
