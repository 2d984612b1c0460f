// A list to choose from beside the chosen item: the layout of three of the sections.

const LIST_STEP = 100;

function listBeside(controls, list, remarks, detail) {
  const side = el("div", { class: "side" }, el("div", { class: "controls" }, controls), list);
  side.append(...[remarks].flat(Infinity));
  return el("div", { class: "browser" }, side, detail);
}

/** What stands in place of an item that the address names and the report does not have. */
function noSuchItem(noun, list) {
  const held = `It holds ${whole(list.length)}, numbered from 0 to ${whole(list.length - 1)}.`;
  return [heading(`There is no ${noun} “${state.item}” in this report`), quiet(held)];
}

/** A section of `names` that can be searched and sorted.
 *
 * `orders` maps the choice `order` to its title and a function from a head to a comparison; the
 * default order has the key "". `aside` and `detail` draw an item, for the list and beside it.
 */
function searchableView(section, { noun, names, orders, aside, detail, remarks = [] }) {
  const name = section.dataset.view;
  const [list, panel] = [el("div", { class: "list" }), el("article", { class: "card detail" })];
  let [limit, lastChosen] = [LIST_STEP, null];

  function backToTop() {
    list.scrollTop = 0;
  }
  function reorder({ target }) {
    choose({ order: target.value });
    backToTop();
  }
  const search = searchBox(`Search ${name}`, () => list.querySelector("a")?.click(), backToTop);
  const order = el(
    "select",
    { "aria-label": "Order", "data-key": "order", onchange: reorder },
    Object.entries(orders).map(([value, [title]]) => el("option", { value }, title)),
  );
  section.append(listBeside([search, order], list, remarks, panel));

  function drawList(head, found, chosen) {
    const item = (at) => {
      const href = linkTo(name, at, { find: state.find, order: state.order });
      const attributes = { href, "aria-current": at === chosen, "data-key": `item ${at}` };
      return el("a", attributes, el("span", {}, names[at]), el("small", {}, aside(head, at)));
    };
    const more = () => {
      limit += LIST_STEP;
      drawList(head, found, chosen);
      list.children[limit - LIST_STEP].focus();
    };
    const title = `Show more (${whole(found.length - limit)} left)`;
    fill(
      list,
      found.slice(0, limit).map(item),
      found.length > limit && el("button", { class: "more", onclick: more }, title),
      !found.length && quiet("Nothing matches."),
    );
  }

  return (head) => {
    const key = state.order in orders ? state.order : "";
    const sorted = range(names.length).sort(orders[key][1](head));
    const query = state.find?.trim().toLowerCase() ?? "";
    const isExact = (at) => names[at].toLowerCase() === query;
    const found = sorted
      .filter((at) => matches(names[at], query))
      .sort((a, b) => isExact(b) - isExact(a));
    const chosen = positionIn(names)(state.item ?? found[0] ?? sorted[0]);
    // The list reaches just beyond a newly chosen item, so that arrow keys can go on from there.
    if (chosen !== lastChosen) limit = Math.max(limit, found.indexOf(chosen) + 2);
    lastChosen = chosen;
    showValue(search, state.find);
    showValue(order, key);
    drawList(head, found, chosen);
    fill(panel, chosen === undefined ? noSuchItem(noun, names) : detail(head, chosen));
    return chosen ?? state.item;
  };
}
