// Draws what the address names, and turns the reader's choices into new addresses.

/** Each takes its section, and returns a function that draws it and gives the item it shows. */
const VIEWS = {
  overview: overviewView,
  decisions: decisionsView,
  concepts: conceptsView,
  classes: classesView,
};
const drawers = {};
const lastVisits = {};
const currentSection = () => document.querySelector(`[data-view=${state.section}]`);

function drawFrame(head) {
  for (const part of document.querySelectorAll("[data-view], [data-head]")) {
    const { view = state.section, head: key = head.key } = part.dataset;
    part.hidden = view !== state.section || key !== head.key;
  }
  const heading = document.getElementById("switch-name").textContent;
  const titles = heads.map(({ key, title }) => [key, title]);
  fill(
    document.getElementById("heads"),
    segmented(heading, titles, head.key, (key) => choose({ head: key })),
  );
  const lacking = `The address asks for ${state.problems.join(" and ")}, which this report lacks.`;
  fill(document.getElementById("notice"), state.problems.length > 0 && notes([lacking]));
}

/** Each tab leads to its section as the reader left it. */
function drawTabs() {
  for (const link of document.querySelectorAll("nav a")) {
    const section = link.dataset.section;
    link.href = addressOf({ ...lastVisits[section], section, head: state.head });
    link.setAttribute("aria-current", section === state.section ? "page" : "false");
  }
}

/** Draws `state`, and gives the focus to the control that `memory` stands for. */
function draw(memory) {
  const head = chosenHead();
  drawFrame(head);
  drawers[state.section] ??= VIEWS[state.section](currentSection());
  state.item = drawers[state.section](head);
  lastVisits[state.section] = state;
  drawTabs();
  if (!memory) return;
  const heir = recall(memory) ?? blockAround(memory) ?? visible("main [data-heading]")[0];
  (heir ?? currentSection()).focus({ preventScroll: true });
}

/** Makes `next` the state, as a new step in the history unless it `replaces` the last one. */
function visit(next, { replaces = false } = {}) {
  const [before, focus] = [state, remember(document.activeElement)];
  state = { ...next, problems: [] };
  const isElsewhere = state.section !== before.section || `${state.item}` !== `${before.item}`;
  history.replaceState({ focus }, "");
  if (addressOf(state) !== location.hash) {
    history[replaces ? "replaceState" : "pushState"]({ focus }, "", addressOf(state));
  }
  if (isElsewhere) {
    releaseHeights();
    draw(focus);
    revealItem();
  } else if (pressed?.isConnected) holdStill(pressed, () => draw(focus));
  else draw(focus);
}

/** Changes some choices, and keeps the others. `undefined` takes a choice back. */
const choose = (changes, options) => visit({ ...state, ...changes }, options);

function revealItem() {
  scrollToChosen(visible(".list, .gallery")[0]);
  scrollToDetail(currentSection());
}

/** Left and right step through the section's items. So do up and down, from within its list.
 *
 * On a concept's switch, they move between its sides. While any is set, they work only in the
 * list, as leaving the image would clear it.
 */
function stepByArrow(event) {
  const [list] = visible(".list, .gallery");
  const isModified = event.altKey || event.ctrlKey || event.metaKey || event.shiftKey;
  if (!list || isModified || event.target.closest("input, select, .scrolls")) return;
  const sides = event.target.closest(".detail .segmented")?.children;
  if (sides) return sides[["ArrowLeft", "ArrowRight"].indexOf(event.key)]?.focus();
  if (isAnySwitchSet() && !list.contains(event.target)) return;
  const items = [...list.querySelectorAll("a")];
  const across = items.filter((item) => item.offsetTop === items[0].offsetTop).length;
  const steps = { ArrowLeft: -1, ArrowRight: 1 };
  if (list.contains(event.target)) Object.assign(steps, { ArrowUp: -across, ArrowDown: across });
  const from = items.findIndex((item) => item.getAttribute("aria-current") === "true");
  const next = items[from + steps[event.key]];
  if (!next) return;
  event.preventDefault();
  next.focus({ preventScroll: true });
  visit(readAddress(next.hash), { replaces: event.repeat });
}

function followLink(event) {
  const link = event.target.closest("a[href^='#']");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  visit(readAddress(link.hash));
}

/** After Back, Forward or a typed address. The browser then restores the page's scrolling. */
function followHistory() {
  state = readAddress(location.hash);
  releaseHeights();
  draw(history.state?.focus);
  if (history.state) scrollToChosen(visible(".list, .gallery")[0]);
  else if (state.item !== undefined) revealItem();
}

let pressed = null;
const notePress = (event) => (pressed = event.target.closest("main button[data-key]"));
addEventListener("click", notePress, { capture: true });
addEventListener("click", followLink);
addEventListener("click", () => (pressed = null));
addEventListener("keydown", stepByArrow);
addEventListener("popstate", followHistory);

// Whatever is scrolled to, or gets the focus, stays clear of the toolbar at any width.
const toolbar = document.querySelector(".toolbar");
const measureToolbar = () =>
  document.documentElement.style.setProperty("--toolbar", `${toolbar.offsetHeight}px`);
new ResizeObserver(measureToolbar).observe(toolbar);

draw();
measureToolbar();
if (state.item !== undefined) revealItem();
