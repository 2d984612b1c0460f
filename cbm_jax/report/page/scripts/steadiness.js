// Redrawing replaces elements. These keep the focus, and the control under the pointer, in place.
// A control is known across redraws by its `data-key`.

const visible = (selector) =>
  [...document.querySelectorAll(selector)].filter((element) => !element.closest("[hidden]"));
const withKey = (key) => visible("[data-key]").filter((element) => element.dataset.key === key);

/** Something that can be saved in the history, and from which `recall` finds the control again. */
function remember(control) {
  const key = control?.dataset.key;
  if (key === undefined) return null;
  const blocks = visible("[data-steady]").filter((block) => block.contains(control));
  const around = blocks.map((block) => block.dataset.steady).reverse();
  return { key, nth: withKey(key).indexOf(control), around };
}

function recall(memory) {
  const found = memory ? withKey(memory.key) : [];
  return found[memory?.nth] ?? found[0];
}

/** For a control that has gone, the innermost block that held it and is still there. */
function blockAround({ around = [] }) {
  const blocks = visible("[data-steady]");
  const block = around.map((name) => blocks.find((b) => b.dataset.steady === name)).find(Boolean);
  block?.setAttribute("tabindex", -1);
  return block;
}

function releaseHeights() {
  for (const block of document.querySelectorAll("[data-steady]")) block.style.minHeight = "";
}

/** Runs `redraw` so that a second press without moving meets the same control.
 *
 * Blocks marked `data-steady` are kept from shrinking, and scrolling makes up for any that grow.
 */
function holdStill(control, redraw) {
  const blocks = () => visible("[data-steady]").map((block) => [block.dataset.steady, block]);
  const heights = new Map(blocks().map(([name, block]) => [name, block.offsetHeight]));
  const [memory, top, scrolled] = [remember(control), control.getBoundingClientRect().top, scrollY];
  redraw();
  for (const [name, block] of blocks()) block.style.minHeight = `${heights.get(name) ?? 0}px`;
  const heir = recall(memory);
  scrollTo(scrollX, heir ? scrollY + heir.getBoundingClientRect().top - top : scrolled);
}

/** Scrolls a list, and not the page, until it shows its chosen item. */
function scrollToChosen(list) {
  const item = list?.querySelector("[aria-current=true]");
  if (!item) return;
  const [inner, outer] = [item, list].map((element) => element.getBoundingClientRect());
  if (inner.top >= outer.top && inner.bottom <= outer.bottom) return;
  list.scrollTop += inner.top - outer.top - (outer.height - inner.height) / 2;
}

/** Scrolls the page if the chosen item, or the start of its detail, is out of sight. */
function scrollToDetail(section) {
  const { top } = (section.querySelector(".detail") ?? section).getBoundingClientRect();
  const item = section.querySelector("a[aria-current=true]")?.getBoundingClientRect();
  const toolbar = document.querySelector(".toolbar").getBoundingClientRect();
  if (top < toolbar.bottom || top > 0.6 * innerHeight || item?.bottom > innerHeight) {
    section.scrollIntoView();
  }
}
