// One image's decision: the likeliest classes, and the terms of a class's logit.

/** Returns the panel, and the function that shows an image in it. */
function decisionPanel() {
  const edits = new Map();
  const [outcome, reasons] = [el("div"), el("div")];
  const [intervention, drawIntervention] = interventionPanel(edits, draw);
  let [head, image, explained, patch] = [null, null, null, null];

  function rankedClass({ label, probability }, decision) {
    const explain = () => {
      explained = label === decision.ranking[0].label ? null : label;
      draw();
    };
    const button = {
      "aria-pressed": label === decision.label,
      "data-key": label,
      onclick: explain,
    };
    return {
      name: head.recorded
        ? classes[label]
        : el("button", { class: "plain", ...button }, classes[label]),
      detail: label === images[image].label && "true class",
      value: probability,
      text: percent(probability),
      kind: label === decision.label ? "" : "minor",
    };
  }

  function drawPicture() {
    const { row, id } = images[image];
    const choose = (at) => {
      patch = at;
      draw();
    };
    const own = content.pictures[row];
    return own && picture(row, id, head.key === "low" && patchButtons(own.frame, patch, choose));
  }

  function drawOutcome(decision) {
    const { id, label: truth } = images[image];
    const [{ label, probability }] = decision.ranking;
    const before = head.predicted[image];
    const verdict = label === truth ? "Right" : `Wrong: it is ${classes[truth]}`;
    const change = label === before ? "The same class as before" : `Was ${classes[before]}`;
    const summary = el(
      "div",
      {},
      quiet(id),
      el(
        "h2",
        {},
        el("span", { id: "prediction" }, classes[label]),
        " ",
        el("small", {}, percent(probability)),
      ),
      el(
        "p",
        { class: "tags" },
        el("span", { class: label === truth ? "tag good" : "tag bad" }, verdict),
        edits.size > 0 && !head.recorded && el("span", { class: "tag" }, change),
      ),
      bars(
        decision.ranking.map((ranked) => rankedClass(ranked, decision)),
        [1],
      ),
    );
    fill(outcome, el("div", { class: "outcome" }, drawPicture(), summary));
    document.getElementById("announcer").textContent = `${classes[label]}. ${verdict}.`;
  }

  function drawReasons(decision) {
    const rows = decision.reasons.map(({ concept, score, weight, contribution }) => ({
      name: [score < 0 && el("b", { class: "not" }, "NOT "), conceptLink(concept)],
      detail: `score ${signed(score)} × weight ${signed(weight)}`,
      value: contribution,
      control: !head.recorded && conceptSwitch(concept, edits, draw),
      kind: "reason",
    }));
    rows.push(
      { name: "remainder", value: decision.remainder, kind: "minor" },
      { name: "bias", value: decision.bias, kind: "minor" },
      { name: "logit", value: decision.logit, kind: "total" },
    );
    const isChosen = decision.label === decision.ranking[0].label;
    fill(
      reasons,
      el("h3", {}, isChosen ? "Why " : "Why not ", classLink(decision.label)),
      el("div", { id: "reasons", class: head.recorded ? "" : "switched" }, bars(rows)),
      decision.gates && openGates(decision.gates, patch),
    );
  }

  function draw() {
    const decision = decide(head, image, edits, explained);
    drawOutcome(decision);
    drawReasons(decision);
    drawIntervention(head, images[image].label, decision);
  }

  function show(newHead, newImage) {
    if (newImage !== image) {
      edits.clear();
      [explained, patch] = [null, null];
    }
    [head, image] = [newHead, newImage];
    draw();
  }
  return [el("article", { class: "card detail" }, outcome, reasons, intervention), show];
}
