// The concepts: a searchable list, and each one's images, measures and classes.

const USERS = 12;
const VERDICT_TAGS = { concept: "tag good", "class detector": "tag bad", "no signal": "tag bad" };

/** Each hit is a row, its class, its score and its boxes. */
function strip(title, hits) {
  const figure = ([row, label, score, boxes]) => {
    const overlays = boxes.map((box) => el("span", { class: "box", style: placed(box) }));
    const shown = picture(row, classes[label], overlays);
    const at = images.findIndex((image) => image.row === row);
    const name = row in content.pictures && el("span", {}, classes[label]);
    return el(
      "figure",
      {},
      at < 0 ? shown : el("a", { href: `#decisions/${at}` }, shown),
      el("figcaption", {}, el("b", {}, score.toFixed(2)), name),
    );
  };
  return hits?.length > 0 && [el("h3", {}, title), el("div", { class: "strip" }, hits.map(figure))];
}

function conceptDetail(head, k) {
  const [verdict, examples] = [concepts.verdicts[k], concepts.examples[k]];
  const level = isGated && levelOf(k);
  head = level || head;
  const measure = ({ title, digits, values }) =>
    el("div", {}, el("dt", {}, title), el("dd", {}, values[k]?.toFixed(digits) ?? "undefined"));
  const users = classes
    .map((_, label) => ({ label, value: weightOf(head, label, k) }))
    .filter(({ value }) => value !== 0)
    .sort((a, b) => Math.abs(b.value) - Math.abs(a.value));
  const rows = users.slice(0, USERS).map(({ label, value }) => ({ name: classLink(label), value }));
  return [
    el("h2", {}, concepts.names[k]),
    el(
      "p",
      { class: "tags" },
      level && el("span", { class: "tag" }, `${level.title} level`),
      verdict && el("span", { class: VERDICT_TAGS[verdict] ?? "tag" }, `Audit: ${verdict}`),
    ),
    strip(
      isGated
        ? `Most similar test ${level.key === "low" ? "patches" : "images"}`
        : "Most activating test images",
      examples?.top,
    ),
    strip("The detector's most confident boxes", examples?.detected),
    el(
      "h3",
      {},
      `${head.recorded ? "Used most by" : "Used by"} ${counted(users.length, "class", "classes")} ${atHead(head)}`,
    ),
    bars(rows),
    users.length > USERS && quiet(`These are the ${USERS} largest weights.`),
    weightsNote(head),
    concepts.measures.length > 0 && [
      el("h3", {}, "Measures"),
      el("dl", { class: "facts" }, concepts.measures.map(measure)),
    ],
  ];
}

function conceptsView(section) {
  const [list, detail] = [el("div", { class: "list" }), el("article", { class: "card detail" })];
  const search = searchBox("Search concepts", () => drawList());
  const auc = concepts.measures.find(({ key }) => key === "val_auc")?.values;
  let [head, use, chosen] = [null, null, null];
  const orders = {
    "Most weight": (a, b) => use.size[b] - use.size[a],
    "By name": (a, b) => concepts.names[a].localeCompare(concepts.names[b]),
    ...(auc && {
      "Highest AUC": (a, b) => (auc[b] ?? -1) - (auc[a] ?? -1),
      "Lowest AUC": (a, b) => (auc[a] ?? 2) - (auc[b] ?? 2),
    }),
  };
  const order = el(
    "select",
    { "aria-label": "Order", onchange: () => drawList() },
    Object.keys(orders).map((title) => el("option", {}, title)),
  );

  function aside(k) {
    if (order.value.endsWith("AUC")) return auc[k]?.toFixed(3) ?? "undefined";
    if (isGated) return levelOf(k).title.toLowerCase();
    return use.count[k] ? counted(use.count[k], "class", "classes") : "unused";
  }
  const showItems = growingList(list, (k) =>
    listItem("concepts", k, k === chosen, concepts.names[k], aside(k)),
  );

  function drawList() {
    const found = range(concepts.names.length).filter((k) =>
      matches(concepts.names[k], search.value),
    );
    showItems(found.sort(orders[order.value]));
  }

  const remarks = notes([...concepts.notes, ...content.pictureNotes]);
  section.append(browser([search, order], list, remarks, detail));
  return (newHead, index) => {
    if (newHead !== head) [head, use] = [newHead, usage(newHead)];
    chosen = index in concepts.names ? index : (chosen ?? argmax(use.size));
    drawList();
    fill(detail, conceptDetail(head, chosen));
  };
}
