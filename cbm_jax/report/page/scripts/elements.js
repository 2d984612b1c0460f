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

/** Replaces the content of `parent`. Focus and scrolling stay with the same `data-key`. */
function fill(parent, ...children) {
  const focused = parent.contains(document.activeElement) && document.activeElement;
  const scrolled = parent.scrollTop;
  parent.replaceChildren(...el("div", {}, children).childNodes);
  parent.scrollTop = scrolled;
  if (!focused) return;
  const keyed = [...parent.querySelectorAll("[data-key]")];
  const heir = keyed.find((own) => own.dataset.key === focused.dataset.key) ?? keyed[0];
  heir?.focus({ preventScroll: true });
}

const percent = (share, digits = 1) => `${(100 * share).toFixed(digits)}%`;
const signed = (value) => (value < 0 ? "−" : "+") + Math.abs(value).toFixed(2);
const whole = (count) => count.toLocaleString("en");
const counted = (count, one, many = `${one}s`) => `${whole(count)} ${count === 1 ? one : many}`;
const matches = (name, query) => name.toLowerCase().includes(query.trim().toLowerCase());

function atHead({ key, title, isSparse }) {
  if (isSparse) return `at NEC ${key}`;
  return isGated ? `at ${title.toLowerCase()} level` : "in the dense head";
}

const quiet = (...text) => el("p", { class: "quiet" }, text);
const notes = (texts) => texts.map((text) => el("p", { class: "note" }, text));
const conceptLink = (k) => el("a", { href: `#concepts/${k}` }, concepts.names[k]);
const classLink = (label) => el("a", { href: `#classes/${label}` }, classes[label]);

/** Buttons of which at most one is pressed. `choices` are pairs of a value and its title. */
function segmented(name, choices, chosen, choose, key = name) {
  const buttons = choices.map(([value, title]) =>
    el(
      "button",
      {
        "aria-pressed": value === chosen,
        "data-key": `${key} ${value}`,
        onclick: () => choose(value),
      },
      title,
    ),
  );
  return el("div", { class: "segmented", role: "group", "aria-label": name }, buttons);
}

function searchBox(name, oninput) {
  return el("input", { type: "search", placeholder: name, "aria-label": name, oninput });
}

/** Rows of `{ name, detail, value, text, control, kind }`, with bars that share a zero. */
function bars(rows, scale = rows.map((row) => row.value)) {
  const [low, high] = [Math.min(0, ...scale), Math.max(0, ...scale)];
  const share = (length) => percent(length / (high - low || 1), 2);
  const row = ({ name, detail, value, text = signed(value), control, kind = "" }) =>
    el(
      "li",
      { class: kind },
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
  const own = content.pictures[row];
  if (!own) return el("span", { class: "picture absent" }, el("span", {}, description));
  const side = Math.max(...own.size);
  const [x, y] = own.size.map((length) => (1 - length / side) / 2);
  const image = el("img", {
    src: own.url,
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

/** Shows the first of many items, with a button for more. Returns the function that sets them. */
function growingList(parent, drawItem, step = 100) {
  let limit = step;
  return function show(items) {
    const more = () => {
      limit += step;
      show(items);
      parent.children[limit - step].focus();
    };
    const title = `Show more (${whole(items.length - limit)} left)`;
    fill(
      parent,
      items.slice(0, limit).map(drawItem),
      items.length > limit && el("button", { class: "more", onclick: more }, title),
      !items.length && quiet("Nothing matches."),
    );
  };
}

function listItem(view, index, isChosen, name, aside) {
  const link = { href: `#${view}/${index}`, "aria-current": isChosen, "data-key": index };
  return el("a", link, el("span", {}, name), el("small", {}, aside));
}

/** A list to choose from, beside what was chosen. */
function browser(controls, list, remarks, detail) {
  const side = el(
    "div",
    { class: "side" },
    el("div", { class: "controls" }, controls),
    list,
    remarks,
  );
  return el("div", { class: "browser" }, side, detail);
}

function weightsNote(head) {
  const kept = `each class's ${content.shownWeights} largest weights`;
  return head.recorded && notes([`To keep the page small, it holds only ${kept} ${atHead(head)}.`]);
}
