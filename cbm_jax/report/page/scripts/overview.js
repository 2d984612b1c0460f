// The overview's charts. Its tables are in the template.

function chartCard(description) {
  return el("div", { class: "card" }, el("h2", {}, description.title), chart(description));
}

function denseLevels() {
  return [
    { name: "dense probe", y: metrics.baselines?.probe.accuracy, kind: "level" },
    { name: "own dense head", y: metrics.accuracy_dense, kind: "level own" },
  ].filter(({ y }) => y !== undefined);
}

function accuracyByNec(head) {
  const curve = (name, { anec }) => ({
    name,
    points: Object.entries(anec).map(([nec, y]) => ({ x: +nec, y })),
  });
  const series = [curve(metrics.method, metrics)];
  if (metrics.baselines) series.push(curve("random CBL", metrics.baselines.random));
  const ticks = [...new Set(series.flatMap((own) => own.points.map((point) => point.x)))];
  return chartCard({
    title: "Accuracy against NEC",
    x: { title: "NEC (non-zero weights per class)", ticks: ticks.sort((a, b) => a - b) },
    y: shareAxis,
    series,
    levels: denseLevels(),
    marked: head.isSparse && +head.key,
  });
}

function regularisationPath(head) {
  const points = Object.entries(metrics.heads).map(([nec, { lam, source_nec }]) => ({
    x: lam,
    y: source_nec,
    text: percent(metrics.anec[nec], 0),
  }));
  if (points.length === 1) {
    const note = "One head makes no path. Train with several targets, such as --nec 1,2,3,4,5.";
    return el("div", { class: "card" }, el("h2", {}, "Regularisation path"), quiet(note));
  }
  return chartCard({
    title: "Regularisation path",
    x: penaltyAxis,
    y: {},
    series: [{ name: "NEC before pruning, with the head's test accuracy", points }],
    marked: metrics.heads[head.key]?.lam,
  });
}

function sparsitySearch({ tried, wanted }) {
  const points = tried.map(({ active, accuracy }) => ({ x: active, y: accuracy }));
  return chartCard({
    title: "Accuracy against the share of open gates",
    x: { ...shareAxis, title: "Open gates, with the share asked for" },
    y: shareAxis,
    series: [{ name: "validation", points: points.sort((a, b) => a.x - b.x) }],
    marked: wanted,
  });
}

function weakestClasses(head) {
  const rows = classes
    .map((_, label) => ({ name: classLink(label), value: classAccuracy(head, label) }))
    .filter((row) => !Number.isNaN(row.value))
    .sort((a, b) => a.value - b.value)
    .slice(0, 6)
    .map((row) => ({ ...row, text: percent(row.value) }));
  const title = el("h2", {}, `Least accurate classes ${atHead(head)}`);
  return el("div", { class: "card" }, title, bars(rows, [1]));
}

function mostUsedConcepts(head) {
  const { size } = usage(head);
  const rows = range(size.length)
    .filter((k) => size[k] > 0)
    .sort((a, b) => size[b] - size[a])
    .slice(0, 6)
    .map((k) => ({ name: conceptLink(k), value: size[k], text: size[k].toFixed(2) }));
  const title = el("h2", {}, `Concepts with the most weight ${atHead(head)}`);
  return el("div", { class: "card" }, title, bars(rows), weightsNote(head));
}

function overviewView() {
  return (head) =>
    fill(
      document.getElementById("charts"),
      !isGated && [accuracyByNec(head), regularisationPath(head)],
      mostUsedConcepts(head),
      weakestClasses(head),
      metrics.search && sparsitySearch(metrics.search),
    );
}
