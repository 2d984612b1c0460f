// The classes: each one's weights, their path, and what it is taken for.

const CLASS_WEIGHTS = 30;
const PATH_CONCEPTS = 6;

/** NaN for a class with no test image. */
const classAccuracy = (head, label) => head.right[label] / content.classSizes[label];

function weightPath(head, label, weights) {
  const path = heads.filter((own) => own.isSparse && !own.recorded);
  if (path.length < 2 || !weights.length) return null;
  const series = weights.slice(0, PATH_CONCEPTS).map(({ concept }) => ({
    name: concepts.names[concept],
    points: path.map((own) => ({
      x: metrics.heads[own.key].lam,
      y: weightOf(own, label, concept),
    })),
  }));
  const title = "The largest weights along the regularisation path";
  const marked = metrics.heads[head.key]?.lam;
  return [el("h3", {}, title), chart({ title, x: penaltyAxis, y: {}, series, marked })];
}

function classDetail(head, label) {
  const [weights, size] = [weightsOfClass(head, label), content.classSizes[label]];
  const rows = weights
    .slice(0, CLASS_WEIGHTS)
    .map(({ concept, weight }) => ({ name: conceptLink(concept), value: weight }));
  const confusions = head.confusions[label].map(([guess, count]) => ({
    name: classLink(guess),
    value: count,
    text: whole(count),
    kind: "mistaken",
  }));
  const bias = { name: "bias", value: head.bias[label], kind: "minor" };
  return [
    el(
      "h2",
      {},
      classes[label],
      " ",
      size > 0 && el("small", {}, percent(classAccuracy(head, label))),
    ),
    size
      ? [
          quiet(
            `${whole(head.right[label])} of ${counted(size, "test image")} right ${atHead(head)}`,
          ),
          el("h3", {}, "Most often taken for"),
          confusions.length
            ? bars(confusions, [size - head.right[label]])
            : quiet("No other class."),
        ]
      : quiet("The test split has no image of this class."),
    el(
      "h3",
      {},
      head.recorded ? "The largest weights" : counted(weights.length, "non-zero weight"),
    ),
    bars([...rows, bias]),
    weights.length > rows.length && quiet(`These are the ${rows.length} largest.`),
    weightsNote(head),
    weightPath(head, label, weights),
  ];
}

function classesView(section) {
  const [list, detail] = [el("div", { class: "list" }), el("article", { class: "card detail" })];
  const search = searchBox("Search classes", () => drawList());
  let [head, chosen] = [null, 0];
  const rank = (label) => (content.classSizes[label] ? classAccuracy(head, label) : 2);
  const orders = { "In order": () => 0, "Least accurate": (a, b) => rank(a) - rank(b) };
  const order = el(
    "select",
    { "aria-label": "Order", onchange: () => drawList() },
    Object.keys(orders).map((title) => el("option", {}, title)),
  );
  const showItems = growingList(list, (label) => {
    const aside = content.classSizes[label] ? percent(classAccuracy(head, label), 0) : "untested";
    return listItem("classes", label, label === chosen, classes[label], aside);
  });

  function drawList() {
    const found = range(classes.length).filter((label) => matches(classes[label], search.value));
    showItems(found.sort(orders[order.value]));
  }

  section.append(browser([search, order], list, [], detail));
  return (newHead, index) => {
    [head, chosen] = [newHead, index in classes ? index : chosen];
    drawList();
    fill(detail, classDetail(head, chosen));
  };
}
