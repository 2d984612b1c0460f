// The gallery of test images, filtered by class and by right or wrong.

const OUTCOMES = [
  ["", "All"],
  ["right", "Right"],
  ["wrong", "Wrong"],
];

function filtered(head, { class: label, outcome }) {
  return range(images.length).filter(
    (at) =>
      (label === undefined || task.concerns(head, at, label)) &&
      (!outcome || isRight(at, head.predicted[at], label) === (outcome === "right")),
  );
}

/** Goes on to the first image that passes the new filters, unless the chosen one does. */
function refilter(changes) {
  const filters = { class: state.class, outcome: state.outcome, ...changes };
  const shown = filtered(chosenHead(), filters);
  if (shown.includes(state.item)) choose(filters);
  else visit({ section: "decisions", head: state.head, item: shown[0], ...filters });
}

function tile(head, at, isChosen, isTabStop) {
  const [truth, predicted] = [namesOf(images[at].labels), head.predicted[at]];
  const mistake = isRight(at, predicted, state.class) ? "" : `: ${task.mistakeText(at, predicted)}`;
  const choices = isChosen ? state : { class: state.class, outcome: state.outcome };
  const attributes = {
    href: linkTo("decisions", at, choices),
    title: truth + mistake + (isUnfamiliar(at) ? " (unfamiliar)" : ""),
    class: mistake && "wrong",
    tabindex: isTabStop ? 0 : -1,
    "aria-label": truth + mistake,
    "aria-current": isChosen,
    "data-key": `item ${at}`,
  };
  return el("a", attributes, picture(images[at].row, truth));
}

function decisionsView(section) {
  const [panel, drawDecision] = decisionPanel();
  const [gallery, outcomes, tally] = [el("div", { class: "gallery" }), el("div"), quiet()];
  const instead = el("article", { class: "card detail" });
  const held = [...new Set(images.flatMap((image) => image.labels))].sort((a, b) => a - b);
  const onchange = ({ target }) => refilter({ class: positionIn(classes)(target.value) });
  const classFilter = el(
    "select",
    { "aria-label": task.filterName, "data-key": "class", onchange },
    el("option", { value: "" }, `All ${task.nouns}`),
    held.map((label) => el("option", { value: label }, classes[label])),
  );
  const remarks = [tally, notes([...content.imageNotes, ...content.pictureNotes])];
  const layout = listBeside([classFilter, outcomes], gallery, remarks, panel);
  section.append(layout);

  function drawGallery(head, shown, chosen) {
    const tabStop = shown.includes(chosen) ? chosen : shown[0];
    const setOutcome = (outcome) => refilter({ outcome });
    showValue(classFilter, state.class);
    fill(outcomes, segmented("Outcome", OUTCOMES, state.outcome ?? "", setOutcome));
    fill(
      gallery,
      shown.map((at) => tile(head, at, at === chosen, at === tabStop)),
    );
    const wrong = shown.filter((at) => !isRight(at, head.predicted[at], state.class)).length;
    fill(
      tally,
      `${counted(shown.length, "image")}, ${whole(wrong)} wrong ${head.phrase}. `,
      shown.length > 1 &&
        (isAnySwitchSet()
          ? "Opening another one clears the switches."
          : "The keys ← and → step through them."),
      chosen !== undefined && !shown.includes(chosen) && " The open one is not among them.",
    );
  }

  return (head) => {
    const shown = filtered(head, state);
    const chosen = positionIn(images)(state.item ?? shown[0]);
    drawGallery(head, shown, chosen);
    const wanted = chosen === undefined ? instead : panel;
    if (layout.lastChild !== wanted) layout.lastChild.replaceWith(wanted);
    if (chosen !== undefined) drawDecision(head, chosen);
    else if (state.item !== undefined) fill(instead, noSuchItem("image", images));
    else
      fill(instead, heading("No image matches"), quiet(`Choose another ${task.noun} or outcome.`));
    return chosen ?? state.item;
  };
}
