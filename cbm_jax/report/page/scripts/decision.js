// One image's decision: its picture, the likeliest classes, and the reasons for one of them.

function rankedClasses(shown) {
  const { head, decision } = shown;
  const row = ({ label, probability }) => {
    const isExplained = label === decision.label;
    const explain = () => choose({ why: label, versus: undefined });
    return {
      name: head.recorded
        ? classes[label]
        : plainButton(`why ${label}`, classes[label], explain, { "aria-pressed": isExplained }),
      detail: task.remark(shown, label),
      value: probability,
      text: percent(probability),
      kind: task.isProminent(decision, label) ? "" : "minor",
    };
  };
  return el("div", { class: "ranking" }, bars(decision.ranking.map(row), [1]));
}

const PIN_WIDTH = 7.5; // in hundredths of the picture's longer side

/** The place nearest to `point` where a pin lies within the picture and covers none of `taken`. */
function freePlace([x, y], taken, size) {
  const rings = [0, 1.5, 2.7, 3.9].map((pins) => pins * PIN_WIDTH);
  const angles = range(12).map((hour) => (Math.PI * hour) / 6);
  const candidates = rings.flatMap((radius) =>
    angles.map((angle) => [x + radius * Math.cos(angle), y + radius * Math.sin(angle)]),
  );
  const isFree = (place) =>
    place.every((at, axis) => at >= PIN_WIDTH / 2 && at <= size[axis] - PIN_WIDTH / 2) &&
    taken.every((other) => Math.hypot(other[0] - place[0], other[1] - place[1]) >= PIN_WIDTH);
  return candidates.find(isFree) ?? [x, y];
}

/** Each reason's number at its point. One that has no room there stands aside, on a line to it. */
function pointPins({ image }, reasons) {
  const pixels = content.pictures[images[image].row].size;
  const size = pixels.map((length) => (100 * length) / Math.max(...pixels));
  const [taken, lines, pins] = [[], [], []];
  reasons.forEach(({ concept }, at) => {
    const point = placeOf(image, concept).point?.map((share, axis) => share * size[axis]);
    if (!point) return;
    const [x, y] = freePlace(point, taken, size);
    taken.push([x, y]);
    lines.push(svg("line", { x1: point[0], y1: point[1], x2: x, y2: y }));
    const disc = svg("circle", { cx: x, cy: y, r: PIN_WIDTH / 2 });
    pins.push(svg("g", {}, disc, svg("text", { x, y }, at + 1)));
  });
  return svg("svg", { class: "points", viewBox: `0 0 ${size.join(" ")}` }, lines, pins);
}

/** The picture, with the reasons' numbers on its patches or at their points. */
function markedPicture(shown, reasons) {
  const { row, id } = images[shown.image];
  if (!(row in content.pictures)) return null;
  const hasPatches = shown.decision.gates?.patches.length > 0;
  return picture(
    row,
    id,
    hasPatches && patchButtons(shown, reasons),
    places && pointPins(shown, reasons),
  );
}

function outcomeOf(shown, reasons) {
  const { head, image, decision, edits } = shown;
  const [prediction, probability] = task.prediction(decision);
  const [before, right] = [namesOf(head.predicted[image]), isRight(image, decision.predicted)];
  const verdict =
    !isServed && (right ? "Right" : `Wrong: ${task.verdict(image, decision.predicted)}`);
  const change = prediction === before ? "The same as before" : `Was ${before}`;
  document.getElementById("announcer").textContent = `${prediction}.${verdict ? ` ${verdict}.` : ""}`;
  const patches = decision.gates?.patches.length > 0 && patchBoxes(shown, reasons);
  return [
    el(
      "header",
      { "data-steady": "verdict" },
      heading(el("span", { id: "prediction" }, prediction), " ", el("small", {}, probability)),
      el(
        "p",
        { class: "tags" },
        verdict && tag(verdict, right ? "good" : "bad"),
        edits.size > 0 && tag(change),
        el("small", { id: "image-name" }, images[image].id),
      ),
      isUnfamiliar(image) && el("p", { id: "unfamiliar", class: "note" }, content.unfamiliar.text),
    ),
    el(
      "div",
      { class: "outcome", "data-steady": "outcome" },
      markedPicture(shown, reasons),
      patches || rankedClasses(shown),
    ),
    el(
      "div",
      { "data-steady": "gates" },
      decision.gates?.image && gatesOfImage(decision.gates),
      patches && rankedClasses(shown),
      decision.gates && gatesExplained(decision.gates),
    ),
  ];
}

/** Returns the panel, and the function that draws an image's decision in it. */
function decisionPanel() {
  const explanation = el("div", { class: "explanation" });
  const [intervention, drawIntervention] = interventionPanel();

  function drawDecision(head, image) {
    const edits = head.recorded ? new Map() : chosenEdits();
    const label = state.why ?? task.labelToExplain(head, image);
    const versus = task.hasRivals ? state.versus : undefined;
    const unedited = decide(head, image, new Map(), label, versus);
    // The class that is explained stays while switches are pressed, even once another one wins.
    const decision = edits.size ? decide(head, image, edits, unedited.label, versus) : unedited;
    const shown = { head, image, edits, settled: withRivals(edits), decision, unedited };
    const [reasons, others] = splitTerms(shown);
    fill(explanation, outcomeOf(shown, reasons), reasonsOf(shown, reasons, others));
    drawIntervention(shown);
  }
  const attributes = { class: "card detail", "data-steady": "decision" };
  return [el("article", attributes, explanation, intervention), drawDecision];
}
