// The reader's choices, all of which the address holds: #decisions/17?head=10&off=3,8
// So a reload or a mailed link shows the same thing, and Back undoes the last choice.

const SECTIONS = ["overview", "decisions", "concepts", "classes"];

/** A position in `list`, or undefined if `text` is not one. */
const positionIn = (list) => (text) => (/^\d+$/.test(text) && (+text) in list ? +text : undefined);
const oneOf = (values) => (text) => values.find((value) => value === text);

function severalOf(read) {
  return (text) => {
    const values = text.split(",").map(read);
    return values.includes(undefined) ? undefined : values;
  };
}

/** How each choice is read from its text in the address. */
const CHOICES = {
  head: oneOf(heads.map((head) => head.key)),
  class: positionIn(classes),
  outcome: oneOf(["right", "wrong"]),
  on: severalOf(positionIn(concepts.names)),
  off: severalOf(positionIn(concepts.names)),
  why: positionIn(classes),
  versus: positionIn(classes),
  patch: positionIn(range((content.grid ?? 0) ** 2)),
  open: severalOf(oneOf(["remainder", "gates"])),
  order: oneOf(["name", "best", "worst"]),
  find: (text) => text,
};

/** The section, its item as written, the choices, and what the page could not make sense of. */
function readAddress(hash) {
  const [path, query] = hash.slice(1).split("?");
  const [section, item] = path.split("/");
  const state = { section: oneOf(SECTIONS)(section) ?? "overview", item: item || undefined };
  const problems = section && section !== state.section ? [`a section “${section}”`] : [];
  for (const [name, text] of new URLSearchParams(query)) {
    const value = Object.hasOwn(CHOICES, name) ? CHOICES[name](text) : undefined;
    if (value === undefined) problems.push(`“${name}=${text}”`);
    else state[name] = value;
  }
  for (const { name, members } of contradictedGroups(state)) {
    problems.push(`an impossible value of “${name}”`);
    for (const side of ["on", "off"])
      state[side] = state[side]?.filter((k) => !members.includes(k));
  }
  return { ...state, problems };
}

function addressOf({ section, item, ...choices }) {
  const query = Object.keys(CHOICES)
    .filter((name) => String(choices[name] ?? "") !== "")
    .map((name) => `${name}=${[choices[name]].flat().map(encodeURIComponent).join(",")}`)
    .join("&");
  return `#${section}${item === undefined ? "" : `/${item}`}${query && `?${query}`}`;
}

let state = readAddress(location.hash);
const chosenHead = () => headOf(state.head ?? content.main);

const isAnySwitchSet = () => state.on?.length > 0 || state.off?.length > 0;

/** The address of an item, for the head that is chosen now. */
const linkTo = (section, item, choices) =>
  addressOf({ ...choices, section, item, head: state.head });

/** `list` with `value` added, or removed if it was there. */
const toggled = (list = [], value) =>
  list.includes(value) ? list.filter((other) => other !== value) : [...list, value];
