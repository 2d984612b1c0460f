// Line charts in SVG, drawn at the width that they get so that their text keeps its size.

const CHART = { height: 250, left: 52, right: 26, top: 20, bottom: 42 };

function roundTicks(low, high) {
  const rough = (high - low) / 5;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough);
  const first = Math.ceil(low / step);
  return range(Math.floor(high / step) - first + 1).map(
    (i) => +((first + i) * step).toPrecision(6),
  );
}

function logTicks(low, high) {
  const powers = range(Math.ceil(high) - Math.floor(low) + 1).map((i) => Math.floor(low) + i);
  const ticks = powers
    .flatMap((power) => (high - low > 2 ? [1] : [1, 2, 5]).map((lead) => +`${lead}e${power}`))
    .filter((tick) => Math.log10(tick) >= low && Math.log10(tick) <= high);
  return ticks.length > 1 ? ticks : roundTicks(10 ** low, 10 ** high);
}

/** Maps `values` onto the pixels from `start` to `end`, with a margin.
 *
 * A `ranked` axis spaces its ticks evenly. An axis also reaches to the values that it `covers`.
 */
function scale({ log, ranked, ticks, covers = [], most = Infinity }, values, start, end) {
  const warp = log ? Math.log10 : ranked ? (value) => ticks.indexOf(value) : (value) => value;
  const warped = [...values, ...covers, ...(ticks ?? [])].map(warp);
  const [least, greatest] = [Math.min(...warped), Math.max(...warped)];
  const margin = 0.06 * (greatest - least) || 0.05 * Math.abs(greatest) || 1;
  const [low, high] = [least - margin, greatest + margin];
  const spacing = Math.ceil((ticks?.length ?? 1) / 10);
  return {
    at: (value) => start + ((end - start) * (warp(value) - low)) / (high - low),
    ticks: (ticks ?? (log ? logTicks : roundTicks)(low, high)).filter(
      (tick, i) => tick <= most && i % spacing === 0,
    ),
  };
}

function drawChart({ title, x, y, series, levels = [], marked }, width) {
  const { height, left, right, top, bottom } = CHART;
  const points = series.flatMap((each) => each.points);
  const heights = [...points.map((point) => point.y), ...levels.map((level) => level.y)];
  const across = scale(
    x,
    points.map((point) => point.x),
    left,
    width - right,
  );
  const up = scale(y, heights, height - bottom, top);
  const text = (x, y, anchor, ...words) => svg("text", { x, y, "text-anchor": anchor }, words);
  const rule = (value, kind) =>
    svg("line", { class: kind, x1: left, x2: width - right, y1: up.at(value), y2: up.at(value) });
  const [formatX, formatY] = [x, y].map((axis) => axis.format ?? String);

  const curve = ({ name, points }, i) => {
    const places = points.map((point) => [across.at(point.x), up.at(point.y)]);
    const dots = points.map((point, at) => {
      const [cx, cy] = places[at];
      const hint = `${name}: ${formatY(+point.y.toPrecision(3))} at ${+point.x.toPrecision(3)}`;
      return [
        svg("circle", { cx, cy, r: 3.5 }, svg("title", {}, hint)),
        point.text && text(cx + 3, cy - 9, "start", point.text),
      ];
    });
    return svg("g", { class: `series-${i}` }, svg("polyline", { points: places.join(" ") }), dots);
  };
  const markedAt = marked && across.at(marked);
  return svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title },
    up.ticks.map((tick) => [
      rule(tick, "grid"),
      text(left - 8, up.at(tick) + 4, "end", formatY(tick)),
    ]),
    across.ticks.map((tick) =>
      text(across.at(tick), height - bottom + 18, "middle", formatX(tick)),
    ),
    text((left + width - right) / 2, height - 4, "middle", x.title),
    marked &&
      svg("line", { class: "marked", x1: markedAt, x2: markedAt, y1: top, y2: height - bottom }),
    levels.map((level) => rule(level.y, level.kind)),
    series.map(curve).reverse(),
  );
}

/** `series` have a name and points; `levels` are dashed lines; `marked` is an x to point out. */
function chart(description) {
  const plot = el("div", { class: "plot", style: `height: ${CHART.height}px` });
  const observer = new ResizeObserver(() => {
    if (!plot.isConnected) observer.disconnect();
    else if (plot.clientWidth) plot.replaceChildren(drawChart(description, plot.clientWidth));
  });
  observer.observe(plot);
  const keys = [
    description.series.map(({ name }, i) => el("li", { class: `series-${i}` }, name)),
    (description.levels ?? []).map(({ name, kind }) => el("li", { class: kind }, name)),
  ];
  return el("figure", { class: "chart" }, el("ul", { class: "legend" }, keys), plot);
}

const shareAxis = { most: 1, format: (share) => `${+(100 * share).toFixed(2)}%` };
const penaltyAxis = {
  title: "λ, the strength of the penalty",
  log: true,
  format: (lam) => (lam < 1e-4 ? lam.toExponential() : String(lam)),
};
