// A gated decision's open gates: those of the whole image, and those of each patch.

const IMAGE_NAMES = 8;
const PATCH_NAMES = 4;
const OWNERS_NAMED = 3;

const togglePatch = (at) => () => choose({ patch: at === state.patch ? undefined : at });

/** The patch that a term's score came from, if the head reads patches and the page can tell. */
const patchOf = ({ gates, label }, { concept }) => gates?.patchOf?.(label, concept);

/** The reasons that came from one patch, each with its number. */
function reasonsIn(patch, decision, reasons) {
  return reasons
    .map((term, at) => ({ ...term, number: at + 1 }))
    .filter((term) => patchOf(decision, term) === patch);
}

/** Patches are lettered, as numbers mark the reasons. */
function patchName(at) {
  const letter = String.fromCharCode(65 + (at % 26));
  return at < 26 ? letter : patchName(Math.floor(at / 26) - 1) + letter;
}

function patchButtons({ image, decision }, reasons) {
  const button = (at) => {
    const attributes = {
      "aria-label": `Patch ${patchName(at)}`,
      "aria-pressed": at === state.patch,
      "data-key": `patch ${at}`,
      onclick: togglePatch(at),
    };
    const numbers = reasonsIn(at, decision, reasons).map(({ number }) => numberMark(number));
    return el("button", attributes, el("b", {}, patchName(at)), numbers);
  };
  const style = `${placed(content.pictures[images[image].row].frame)}; --grid: ${content.grid}`;
  return el("span", { class: "patches", style }, range(content.grid ** 2).map(button));
}

/** The first `few` names or all of them. `button` makes the control that switches between those. */
function namesList({ names, count }, few, isWhole, button) {
  if (!count) return el("small", {}, "none");
  const shown = isWhole ? names : names.slice(0, few);
  const more = `and ${whole(count - shown.length)} more`;
  if (names.length <= few) return [shown.join(", "), count > names.length && ` ${more}`];
  const unheld = isWhole && count > names.length && ` ${more}`;
  return [shown.join(", "), unheld, " ", button(isWhole ? "show fewer" : more)];
}

/** Each patch's reasons and then its other open gates, laid out as the patches are. */
function patchBoxes({ decision }, reasons) {
  const cell = ({ names, count }, at) => {
    const own = reasonsIn(at, decision, reasons);
    const texts = own.map((term) => qualifierOf(term) + concepts.names[term.concept]);
    const rest = names.filter((name) => !texts.includes(name));
    const others = { names: rest, count: count - names.length + rest.length };
    const button = (text) => plainButton(`names ${at}`, text, togglePatch(at));
    const list = namesList(others, PATCH_NAMES, at === state.patch, button);
    return el(
      "li",
      { "aria-current": at === state.patch },
      el("b", {}, patchName(at)),
      own.map(({ number }, i) => el("p", {}, numberMark(number), el("span", {}, texts[i]))),
      (others.count > 0 || !own.length) && [
        el("small", {}, own.length ? "Also open: " : "Open: "),
        el("span", { class: "others" }, list),
      ],
    );
  };
  const attributes = { class: "patch-grid scrolls", style: `--grid: ${content.grid}` };
  return el(
    "ol",
    { ...attributes, "aria-label": "Open gates by patch" },
    decision.gates.patches.map(cell),
  );
}

function gatesOfImage({ image }) {
  const list = namesList(image, IMAGE_NAMES, isOpen("gates"), (text) => opener("gates", text));
  return (
    headOf("high") &&
    el("p", { id: "image-gates" }, el("b", {}, "Open for the whole image: "), list)
  );
}

function gatesExplained({ uncertainty }) {
  return [
    quiet(
      "The model measures each concept's similarity to the picture, and a gate decides whether " +
        "that counts. An open gate does not mean that the concept is there: it also lets through " +
        "a similarity below the average, which is marked NOT. ",
      gated?.link &&
        "A concept counts in a patch only while the whole image's gate is open for a class that " +
          "has it. So opening a class lets its concepts count, for it or against it.",
    ),
    uncertainty !== null &&
      quiet(
        "Gates open by chance, and one is listed as open if it is in most draws. The model " +
          `averages the draws: ${percent(uncertainty, 0)} of the draws choose another class.`,
      ),
  ];
}

/** Says why an opened gate does not do what its name suggests, if it does not. */
function gateNote({ decision: { gates, terms }, edits }, concept, where) {
  if (!gates || !edits.get(concepts.names[concept])) return null;
  const note = (...text) => el("span", { class: "gate-note" }, text);
  const owners = gates.shutOwnersOf(concept);
  if (owners) {
    const button = (k) =>
      plainButton(`${where} owner ${k}`, concepts.names[k], () => setConcept(k, true));
    const buttons = owners.slice(0, OWNERS_NAMED).map((k, at) => [at > 0 && " or ", button(k)]);
    return note(
      "No effect: it counts only while a class that has it is open for the whole image.",
      owners.length > 0 && [" Open ", buttons, "."],
    );
  }
  const isBelowAverage = terms.find((term) => term.concept === concept)?.score < 0;
  return isBelowAverage && note("Its similarity here is below the average, so it counts as NOT.");
}
