// The pieces that the sections share. Names enter the page only as text, never as markup.

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value !== undefined) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

const el = (tag, attributes = {}, ...children) =>
  build(document.createElement(tag), attributes, children);

const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Replaces the content of `parent`, which stays scrolled as it was. */
function fill(parent, ...children) {
  const scrolled = parent.matches(".list, .gallery") && parent.scrollTop;
  parent.replaceChildren(...el("div", {}, children).childNodes);
  if (scrolled) parent.scrollTop = scrolled;
}

const isNegligible = (value) => Math.abs(value) < 0.005;
const percent = (share, digits = 1) => `${(100 * share).toFixed(digits)}%`;
const whole = (count) => count.toLocaleString("en");
const counted = (count, one, many = `${one}s`) => `${whole(count)} ${count === 1 ? one : many}`;

function signed(value) {
  return isNegligible(value) ? "0.00" : (value < 0 ? "−" : "+") + Math.abs(value).toFixed(2);
}

/** Whether `name` has every word of `query`, whatever their case, accents and punctuation. */
function matches(name, query) {
  const fold = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
  const words = (text) => fold(text).match(/[\p{L}\p{N}]+/gu) ?? [];
  const wanted = words(query);
  if (!wanted.length) return name.includes(query.trim());
  const held = words(name);
  const has = (word) =>
    /^\d/.test(word) ? held.some((other) => other.startsWith(word)) : held.join("").includes(word);
  return wanted.every(has) || fold(name).includes(fold(query.trim()));
}

const quiet = (...text) => el("p", { class: "quiet" }, text);
const notes = (texts) => texts.map((text) => el("p", { class: "note" }, text));
const tag = (text, kind = "") => el("span", { class: `tag ${kind}` }, text);

/** The title of a detail, which takes the focus when the link that led to it has gone. */
const heading = (...text) => el("h2", { "data-heading": "", tabindex: -1 }, text);

function link(section, item, ...children) {
  if (isServed) return el("span", {}, children);
  return el("a", { href: linkTo(section, item), "data-key": `to ${section} ${item}` }, children);
}

const conceptLink = (k) => link("concepts", k, concepts.names[k]);
const classLink = (label) => link("classes", label, classes[label]);

/** A button that reads as a link. */
const plainButton = (key, text, onclick, attributes) =>
  el("button", { class: "plain", "data-key": key, onclick, ...attributes }, text);

/** Opens or closes the part of a decision that the address calls `name`. */
function opener(name, text) {
  const toggle = () => choose({ open: toggled(state.open, name) });
  return plainButton(name, text, toggle, { "aria-expanded": isOpen(name) });
}

const isOpen = (name) => state.open?.includes(name) ?? false;

/** Buttons of which at most one is pressed. `choices` are pairs of a value and its title. */
function segmented(name, choices, chosen, onpress, key = name) {
  const buttons = choices.map(([value, title]) =>
    el(
      "button",
      {
        "aria-pressed": value === chosen,
        "data-key": `${key} ${value}`,
        onclick: () => onpress(value),
      },
      title,
    ),
  );
  return el("div", { class: "segmented", role: "group", "aria-label": name }, buttons);
}

/** Sets the choice `find`. All that is typed into it is one step in the history. */
function searchBox(name, onenter, onchange = () => {}) {
  function oninput({ target: { value } }) {
    choose({ find: value }, { replaces: Boolean(state.find && value) });
    onchange();
  }
  function onkeydown(event) {
    if (event.key !== "Enter" || event.isComposing) return;
    event.preventDefault(); // or the key would go on to press what gets the focus
    onenter();
  }
  const names = { placeholder: name, "aria-label": name, "data-key": "find" };
  return el("input", { type: "search", ...names, oninput, onkeydown });
}

function showValue(control, value = "") {
  if (control.value !== String(value)) control.value = value;
}

/** Rows of `{ name, detail, value, text, control, kind, key }`, with bars that share a zero. */
function bars(rows, scale = rows.map((row) => row.value)) {
  const [low, high] = [Math.min(0, ...scale), Math.max(0, ...scale)];
  const share = (length) => percent(length / (high - low || 1), 2);
  const row = ({ name, detail, value, text = signed(value), control, kind = "", key }) =>
    el(
      "li",
      { class: kind, "data-steady": key },
      el("span", { class: "name" }, el("span", {}, name), detail && el("small", {}, detail)),
      el(
        "span",
        { class: "track", style: `--zero: ${share(-low)}` },
        el("span", {
          class: value < 0 ? "bar against" : "bar",
          style: `left: ${share(Math.min(value, 0) - low)}; width: ${share(Math.abs(value))}`,
        }),
      ),
      el("span", { class: "value" }, text),
      control,
    );
  return el("ul", { class: "bars" }, rows.map(row));
}

function placed([x0, y0, x1, y1]) {
  const [left, top, width, height] = [x0, y0, x1 - x0, y1 - y0].map((share) => percent(share, 2));
  return `left: ${left}; top: ${top}; width: ${width}; height: ${height}`;
}

/** A row's picture, whole and within a square, under `overlays`; without one, its description. */
function picture(row, description, ...overlays) {
  const shown = content.pictures[row];
  if (!shown) return el("span", { class: "picture absent" }, el("span", {}, description));
  const side = Math.max(...shown.size);
  const [x, y] = shown.size.map((length) => (1 - length / side) / 2);
  const image = el("img", {
    src: shown.url,
    alt: description,
    class: side < 64 ? "tiny" : undefined,
  });
  const frame = el(
    "span",
    { class: "frame", style: placed([x, y, 1 - x, 1 - y]) },
    image,
    overlays,
  );
  return el("span", { class: "picture" }, frame);
}

function weightsNote(head) {
  const kept = `each class's ${content.shownWeights} largest weights`;
  return head.recorded && notes([`To keep the page small, it holds only ${kept} ${head.phrase}.`]);
}
