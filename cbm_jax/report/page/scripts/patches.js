// A gated decision's open gates, and the grid of patches over its picture.

const IMAGE_NAMES = 8;
const PATCH_NAMES = 4;

function patchButtons(frame, chosen, choose) {
  const button = (at) => {
    const own = {
      "aria-label": `Patch ${at + 1}`,
      "aria-pressed": at === chosen,
      "data-key": `patch ${at}`,
    };
    return el(
      "button",
      { ...own, onclick: () => choose(at === chosen ? null : at) },
      el("span", {}, at + 1),
    );
  };
  const style = `${placed(frame)}; --grid: ${content.grid}`;
  return el("span", { class: "patches", style }, range(content.grid ** 2).map(button));
}

function namesList({ names, count }, most) {
  const shown = names.slice(0, most);
  const more = count > shown.length && el("small", {}, ` and ${whole(count - shown.length)} more`);
  return count ? [shown.join(", "), more] : el("small", {}, "none");
}

/** The first few of the whole image and of each patch, and all those of the `chosen` patch. */
function openGates({ uncertainty, image, patches }, chosen) {
  const cell = (own, at) => {
    const names = namesList(own, at === chosen ? Infinity : PATCH_NAMES);
    return el("li", { "aria-current": at === chosen }, el("b", {}, at + 1), el("span", {}, names));
  };
  return [
    el("h3", {}, "Open gates"),
    headOf("high") && el("p", {}, el("b", {}, "Whole image: "), namesList(image, IMAGE_NAMES)),
    patches.length > 0 &&
      el("ol", { class: "patch-grid", style: `--grid: ${content.grid}` }, patches.map(cell)),
    uncertainty !== null && quiet(`${percent(uncertainty, 0)} of the draws choose another class.`),
  ];
}
