// All that the review page knows, and the rule for which pictures a label goes to.

export const NONE = document.body.dataset.none;
// Names the workspace and the data set, as another may be served at the same address tomorrow.
export const SITTING = document.body.dataset.sitting;
// Starts the keys of what the browser stores. The number is the format's version.
export const STORE = `vendimia 1 ${SITTING}`;

export const state = {
  summary: null, // the server's figures and classes, once they have come
  view: null, // the class that is being gone through, or null for the queue
  // The screenful. A tile gains `label` or `isSkipped`, `isLoaded` with its picture, and `isSeen` once that has been in
  // view. Its `batch` names what last labelled it: a batch in the store, or a step of this page.
  tiles: [],
  isLoading: false, // the screenful is about to be replaced
  loadProgress: null,
  cursor: null, // a tile
  pointed: null, // the tile that the mouse is passing over
  selected: [], // tiles, in the order of their selection
  isZoomed: false, // on the cursor's tile
  outbox: [], // the steps that the server has yet to confirm, oldest first
  undoable: JSON.parse(sessionStorage.getItem(`${STORE} undo`) ?? "[]"), // this tab's steps, each with the screen before it
  problem: "", // why the server cannot be used now
  notices: [], // what did not go as the person meant, until they close it
  outcome: "", // of the last steps that the server confirmed
  run: { status: "idle" },
};

const listeners = [];
export const subscribe = (listener) => listeners.push(listener);

// Changes the state and draws it at once, so that the next key or click acts on what the page shows.
export function update(changes = {}) {
  Object.assign(state, changes);
  for (const listener of listeners) listener();
}

export const notify = (text) => update({ notices: [...state.notices.filter((each) => each !== text), text] });

export const current = () => state.pointed ?? state.cursor;

// The pictures that a label or a skip goes to, which the page outlines: the zoomed one, or else the selection, or else
// the current one.
export function targets() {
  if (state.isLoading || !state.cursor) return [];
  if (state.isZoomed) return [state.cursor];
  return state.selected.length ? state.selected : [current()];
}

export const isOpen = (tile) => !tile.label && !tile.isSkipped;
export const isSuspect = (tile) => tile.picked === "suspected";
export const isWaiting = (tile) => state.outbox.some((step) => step.id === tile.batch);

// The pictures whose guesses Accept takes: of the selection, or else of the screenful. It overrules no person's label.
export function acceptable() {
  if (state.isLoading) return [];
  const among = state.selected.length ? state.selected : state.tiles;
  return among.filter((tile) => isOpen(tile) && tile.isSeen && tile.guess && !isSuspect(tile));
}

export const classes = () => state.summary?.classes.filter(({ name }) => name !== NONE) ?? [];

// A class's name without the start that all classes share, such as "Grape___".
export function short(name) {
  if (name === NONE) return "none";
  const names = classes().map((each) => each.name), start = names[0]?.match(/^.*?[\s_/:-]+/)?.[0];
  const isShared = start && [name, ...names].every((each) => each.startsWith(start) && each !== start);
  return isShared ? name.slice(start.length) : name;
}
