// The gallery of test images, filtered by class and by right or wrong.

function decisionsView(section) {
  const [panel, showDecision] = decisionPanel();
  const [gallery, outcomes, tally] = [el("div", { class: "gallery" }), el("div"), quiet()];
  const held = [...new Set(images.map((image) => image.label))].sort((a, b) => a - b);
  const classFilter = el(
    "select",
    { "aria-label": "True class", onchange: () => refilter() },
    el("option", { value: "" }, "All classes"),
    held.map((label) => el("option", { value: label }, classes[label])),
  );
  let [head, chosen, outcome] = [null, 0, "all"];

  const isRight = (at) => head.predicted[at] === images[at].label;
  const isShown = (at) =>
    ["", String(images[at].label)].includes(classFilter.value) &&
    ["all", isRight(at) ? "right" : "wrong"].includes(outcome);

  function tile(at) {
    const { row, label } = images[at];
    const title =
      classes[label] + (isRight(at) ? "" : `, taken for ${classes[head.predicted[at]]}`);
    const link = { href: `#decisions/${at}`, title, "aria-label": title, "data-key": at };
    const state = { "aria-current": at === chosen, tabindex: at === chosen ? 0 : -1 };
    return el(
      "a",
      { ...link, ...state, class: isRight(at) ? "" : "wrong" },
      picture(row, classes[label]),
    );
  }

  function drawGallery() {
    const shown = range(images.length).filter(isShown);
    const choices = [
      ["all", "All"],
      ["right", "Right"],
      ["wrong", "Wrong"],
    ];
    const choose = (value) => {
      outcome = value;
      refilter();
    };
    fill(outcomes, segmented("Outcome", choices, outcome, choose));
    fill(gallery, shown.map(tile), !shown.length && quiet("No image matches."));
    if (!shown.includes(chosen)) gallery.querySelector("a")?.setAttribute("tabindex", 0);
    const wrong = shown.filter((at) => !isRight(at)).length;
    tally.textContent = `${counted(shown.length, "image")}, ${whole(wrong)} wrong ${atHead(head)}`;
  }

  function refilter() {
    drawGallery();
    if (!isShown(chosen)) gallery.querySelector("a")?.click();
  }

  gallery.addEventListener("keydown", (event) => {
    const tiles = [...gallery.querySelectorAll("a")];
    const across = tiles.filter((own) => own.offsetTop === tiles[0].offsetTop).length;
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -across, ArrowDown: across }[event.key];
    const next = step && !event.altKey && tiles[tiles.indexOf(document.activeElement) + step];
    if (!next) return;
    event.preventDefault();
    next.focus();
    location.replace(next.href);
  });

  const remarks = [tally, notes([...content.imageNotes, ...content.pictureNotes])];
  section.append(browser([classFilter, outcomes], gallery, remarks, panel));
  return (newHead, index) => {
    [head, chosen] = [newHead, index in images ? index : chosen];
    drawGallery();
    showDecision(head, chosen);
  };
}
