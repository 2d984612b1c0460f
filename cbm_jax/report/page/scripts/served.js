// The page of `cbm serve`: it sends a photo, and shows the answer in the report's decision view.

const [panel, drawDecision] = decisionPanel();
const say = (...texts) => fill(document.getElementById("notice"), notes(texts));
let [pressed, latest] = [null, null];

/** Changes some choices. Unlike the report's, they are in no address, as the photo is in none. */
function choose(changes) {
  const focus = remember(document.activeElement);
  state = { ...state, ...changes };
  const draw = () => drawDecision(chosenHead(), 0);
  if (pressed?.isConnected) holdStill(pressed, draw);
  else draw();
  if (focus) (recall(focus) ?? blockAround(focus))?.focus({ preventScroll: true });
}

/** Makes the photo the page's only image. `Predictor.for_page` writes `answer`. */
function show(name, answer) {
  for (const [path, values] of Object.entries(answer.arrays)) {
    const keys = path.split(".");
    const last = keys.pop();
    keys.reduce((parent, key) => parent[key], { scored, gated })[last] = Float32Array.from(values);
  }
  images[0] = { row: 0, id: name, labels: [], unknown: range(classes.length) };
  content.pictures = [answer.picture];
  content.unfamiliar.images = [answer.unfamiliar];
  places = answer.places && Int8Array.from(answer.places);
  Object.assign(headOf(content.main), answer.head);
  state = {};
  releaseHeights();
  document.querySelector("main").append(panel);
  choose({});
}

async function send(file) {
  if (!file) return say("That is not a file. Drop or paste the photo itself, and not a link to it.");
  latest = file;
  panel.remove();
  say(`Reading ${file.name}…`);
  const answer = await fetch("view", { method: "POST", body: file })
    .then((response) => response.json())
    .catch(() => ({ detail: "The server did not answer. Is it still running?" }));
  if (file !== latest) return;
  if (answer.detail) return say(`${file.name}: ${answer.detail}`);
  say();
  show(file.name, answer);
}

const chooser = document.querySelector("#drop input");
chooser.addEventListener("change", () => {
  if (chooser.files.length) send(chooser.files[0]);
  chooser.value = ""; // so that the same file can be chosen again
});
addEventListener("paste", ({ clipboardData: { files } }) => files.length && send(files[0]));
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  event.preventDefault();
  const { files } = event.dataTransfer;
  if (files.length > 1) say("Drop one photo at a time.");
  else send(files[0]);
});
const notePress = (event) => (pressed = event.target.closest("button[data-key]"));
addEventListener("click", notePress, { capture: true });
addEventListener("click", () => (pressed = null));
