// One image's decision: its reasons, and the switches that intervene on it.

const SUGGESTIONS = 6;
const PATCH_NAMES = 4;

/** Returns the panel, and the function that shows an image in it. */
function decisionPanel() {
  const [outcome, reasons, switches, changes] = range(4).map(() => el("div"));
  const search = searchBox("Find any concept", () => draw());
  const intervention = el("div", { class: "intervention" }, el("h3", {}, "Intervene"));
  intervention.append(search, switches, changes);
  const panel = el("article", { class: "card detail" }, outcome, reasons, intervention);
  const edits = new Map();
  let [head, image, explained, patch] = [null, null, null, null];

  function conceptSwitch(name) {
    const choose = (value) => {
      if (edits.get(name) === value) edits.delete(name);
      else edits.set(name, value);
      draw();
    };
    return segmented(name, [[false, "Off"], [true, "On"]], edits.get(name), choose);
  }

  function rankedClass({ label, probability }, decision) {
    const explain = () => {
      explained = label === decision.ranking[0].label ? null : label;
      draw();
    };
    const button = { "aria-pressed": label === decision.label, "data-key": label, onclick: explain };
    return {
      name: head.recorded ? classes[label] : el("button", { class: "plain", ...button }, classes[label]),
      detail: label === images[image].label && "true class",
      value: probability,
      text: percent(probability),
      kind: label === decision.label ? "" : "minor",
    };
  }

  function patchButtons(patches, frame) {
    const button = (_, at) => {
      const choose = () => {
        patch = patch === at ? null : at;
        draw();
      };
      const own = { "aria-label": `Patch ${at + 1}`, "aria-pressed": at === patch, onclick: choose };
      return el("button", { ...own, "data-key": `patch ${at}` }, el("span", {}, at + 1));
    };
    const style = `${placed(frame)}; --grid: ${content.grid}`;
    return el("span", { class: "patches", style }, patches.map(button));
  }

  function drawOutcome(decision) {
    const { row, id, label: truth } = images[image];
    const [{ label, probability }] = decision.ranking;
    const [before, patches] = [head.predicted[image], decision.gates?.patches ?? []];
    const own = content.pictures[row];
    const verdict = label === truth ? "Right" : `Wrong: it is ${classes[truth]}`;
    const change = label === before ? "Unchanged by your switches" : `Was ${classes[before]}`;
    const shown = own && picture(row, id, patches.length > 0 && patchButtons(patches, own.frame));
    const summary = el(
      "div",
      {},
      el("p", { class: "quiet id" }, id),
      el("h2", {}, el("span", { id: "prediction" }, classes[label]), " ", el("small", {}, percent(probability))),
      el(
        "p",
        { class: "tags" },
        el("span", { class: label === truth ? "tag good" : "tag bad" }, verdict),
        edits.size > 0 && !head.recorded && el("span", { class: "tag" }, change),
      ),
      bars(decision.ranking.map((ranked) => rankedClass(ranked, decision)), [1]),
    );
    fill(outcome, el("div", { class: "outcome" }, shown, summary));
    document.getElementById("announcer").textContent = `${classes[label]}. ${verdict}.`;
  }

  function drawReasons(decision) {
    const rows = decision.reasons.map(({ concept, score, weight, contribution }) => ({
      name: [score < 0 && el("b", { class: "not" }, "NOT "), conceptLink(concept)],
      detail: `score ${signed(score)} × weight ${signed(weight)}`,
      value: contribution,
      control: !head.recorded && conceptSwitch(concepts.names[concept]),
    }));
    rows.push(
      { name: "remainder", value: decision.remainder, kind: "minor" },
      { name: "bias", value: decision.bias, kind: "minor" },
      { name: "logit", value: decision.logit, kind: "total" },
    );
    const isChosen = decision.label === decision.ranking[0].label;
    fill(
      reasons,
      el("h3", {}, isChosen ? "Why " : "Why not ", classLink(decision.label)),
      el("div", { id: "reasons", class: head.recorded ? "" : "switched" }, bars(rows)),
      decision.gates && gateDetails(decision.gates, patch),
    );
  }

  /** What matches the search; without one, the main concepts of the true class and of its rival. */
  function drawSwitches(decision) {
    const truth = images[image].label;
    const rival = decision.ranking.find(({ label }) => label !== truth)?.label ?? truth;
    const labels = [...new Set([truth, rival])];
    const query = search.value.trim();
    const found = query
      ? range(head.first + head.weights.width).filter((k) => matches(concepts.names[k], query))
      : suggestions(head, labels);
    const row = (k) => {
      const weights = labels.map((label) => [classes[label], weightOf(head, label, k)]);
      const uses = weights.filter(([, w]) => w !== 0).map(([name, w]) => `${signed(w)} for ${name}`);
      const detail = k < head.first ? "a gate of the whole image" : uses.join(", ");
      const name = el("span", { class: "name" }, conceptLink(k), el("small", {}, detail));
      return el("li", {}, name, conceptSwitch(concepts.names[k]));
    };
    const count = `The first ${SUGGESTIONS} of ${whole(found.length)} matches.`;
    fill(
      switches,
      el("ul", { class: "switches" }, found.slice(0, SUGGESTIONS).map(row)),
      query && !found.length && quiet("No concept matches."),
      query && found.length > SUGGESTIONS && quiet(count),
    );
  }

  function drawChanges() {
    const undo = (...names) => () => {
      names.forEach((name) => edits.delete(name));
      draw();
      search.focus({ preventScroll: true });
    };
    const chips = [...edits].map(([name, value]) =>
      el("button", { class: "tag", title: "Undo", onclick: undo(name) }, `${name}: ${value ? "on" : "off"} ×`),
    );
    const reset = el("button", { class: "tag", onclick: undo(...edits.keys()) }, "Reset all");
    const call = el("code", {}, pythonCall(head, edits));
    fill(changes, edits.size > 0 && [el("p", { class: "tags" }, chips, reset), call]);
  }

  function draw() {
    const decision = decide(head, image, edits, explained);
    drawOutcome(decision);
    drawReasons(decision);
    search.hidden = changes.hidden = Boolean(head.recorded);
    if (head.recorded) {
      const why = `There are too many weights ${atHead(head)} for the page to hold`;
      fill(switches, notes([`${why}. Intervene from Python, with model.predict(…, values=…).`]));
    } else {
      drawSwitches(decision);
      drawChanges();
    }
  }

  function show(newHead, newImage) {
    if (newImage !== image) {
      edits.clear();
      [explained, patch] = [null, null];
    }
    [head, image] = [newHead, newImage];
    draw();
  }
  return [panel, show];
}

function suggestions(head, labels) {
  const owners = head.first > 0 ? labels : []; // the high level's concepts are the classes' names
  const each = Math.ceil((SUGGESTIONS - owners.length) / labels.length);
  const own = labels.flatMap((label) => weightsOfClass(head, label).slice(0, each));
  return [...new Set([...owners, ...own.map(({ concept }) => concept)])];
}

function pythonCall(head, edits) {
  const inputs = { high: "", low: ", patches", dense: ', "dense"' }[head.key] ?? `, ${head.key}`;
  const pairs = [...edits].map(([name, on]) => `${JSON.stringify(name)}: ${on ? "True" : "False"}`);
  return `model.predict(features${inputs}, values={${pairs.join(", ")}})`;
}

/** The open gates: of the whole image, and of each patch, with all those of the `chosen` one. */
function gateDetails({ uncertainty, image, patches }, chosen) {
  const listed = ({ names, count }, most) => {
    const shown = names.slice(0, most);
    const more = count > shown.length && el("small", {}, ` and ${whole(count - shown.length)} more`);
    return count ? [shown.join(", "), more] : el("small", {}, "none");
  };
  const cells = patches.map((own, at) =>
    el(
      "li",
      { "aria-current": at === chosen },
      el("b", {}, at + 1),
      el("span", {}, listed(own, at === chosen ? Infinity : PATCH_NAMES)),
    ),
  );
  return [
    el("h3", {}, "Open gates"),
    (!patches.length || image.count > 0) && el("p", {}, el("b", {}, "Whole image: "), listed(image, 8)),
    patches.length > 0 && el("ol", { class: "patch-grid", style: `--grid: ${content.grid}` }, cells),
    quiet(`${percent(uncertainty, 0)} of the draws choose another class.`),
  ];
}
