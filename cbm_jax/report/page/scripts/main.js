// Shows the section that the address names, as in #concepts/12, for the chosen head.

const VIEWS = new Map([
  ["overview", overviewView],
  ["decisions", decisionsView],
  ["concepts", conceptsView],
  ["classes", classesView],
]);
const started = new Map();
let chosenHead = headOf(content.main);

function route() {
  const [named, index] = location.hash.slice(1).split("/");
  const view = VIEWS.has(named) ? named : "overview";
  for (const section of document.querySelectorAll("[data-view]")) {
    section.hidden = section.dataset.view !== view;
    if (!section.hidden && !started.has(view)) started.set(view, VIEWS.get(view)(section));
  }
  for (const link of document.querySelectorAll("nav a")) {
    link.setAttribute("aria-current", link.hash === `#${view}` ? "page" : "false");
  }
  const name = isGated ? "Level" : "NEC";
  const choose = (key) => {
    chosenHead = headOf(key);
    route();
  };
  fill(
    document.getElementById("heads"),
    el("span", { class: "quiet", "aria-hidden": true }, name),
    segmented(
      name,
      heads.map(({ key, title }) => [key, title]),
      chosenHead.key,
      choose,
    ),
  );
  started.get(view)(chosenHead, Number.parseInt(index));
}

/** After a link, the start of what it led to is in view. */
function reveal() {
  const section = document.querySelector("[data-view]:not([hidden])");
  const target = section.querySelector(".detail") ?? section;
  if (target.getBoundingClientRect().top < 0) section.scrollIntoView();
}

addEventListener("hashchange", () => {
  route();
  reveal();
});
route();
