// What a person can do. Each action changes the state at once, whether or not the server answers.

import { newId, put } from "./outbox.js";
import { acceptable, current, isOpen, notify, state, targets, update } from "./state.js";
import { keepUndoable, load, save, show } from "./sync.js";

const UNDOABLE = 30;

// Choosing pictures

export const moveTo = (tile) => update({ cursor: tile, pointed: null });
export const selectNone = () => update({ selected: [] });
export const selectAll = () => addToSelection(state.tiles.filter((tile) => isOpen(tile) && tile.isSeen));

function addToSelection(tiles) {
  update({ selected: [...new Set([...state.selected, ...tiles])] });
}

export function moveBy(places, extend) {
  const from = current(), to = state.tiles[Math.max(0, Math.min(state.tiles.indexOf(from) + places, state.tiles.length - 1))];
  if (!to) return;
  if (extend) addToSelection([from, to]);
  moveTo(to);
}

// Selects or deselects a tile. With `extend`, selects all from the last selected one to it.
export function select(tile, extend) {
  if (!tile) return;
  const ends = [state.selected.at(-1), tile].map((each) => state.tiles.indexOf(each));
  if (extend && state.selected.length) addToSelection(state.tiles.slice(Math.min(...ends), Math.max(...ends) + 1));
  else if (state.selected.includes(tile)) update({ selected: state.selected.filter((each) => each !== tile) });
  else addToSelection([tile]);
  moveTo(tile);
}

export function zoom(tile) {
  if (tile) update({ cursor: tile, pointed: null, isZoomed: true });
}

export const unzoom = () => update({ isZoomed: false });

// Steps

// Queues a step, marks its tiles with `markOf(tile)`, and moves the cursor on to the next open one.
function take(step, chosen, markOf) {
  const before = { view: state.view, tiles: structuredClone(state.tiles), place: state.tiles.indexOf(chosen[0]) };
  put({ ...step, shown: Object.fromEntries(chosen.map((tile) => [tile.hash, step.id])) });
  for (const tile of chosen) Object.assign(tile, markOf(tile));
  const entry = { ...before, id: step.id, kind: step.kind, hashes: chosen.map((tile) => tile.hash) };
  keepUndoable([...state.undoable, entry].slice(-UNDOABLE));
  const cursor = state.tiles.slice(state.tiles.indexOf(current())).find(isOpen) ?? current();
  const rest = state.selected.filter((tile) => !chosen.includes(tile)), usedSelection = !state.isZoomed && rest.length < state.selected.length;
  update({ cursor, pointed: null, selected: usedSelection ? [] : rest });
  if (state.tiles.some(isOpen)) save();
  else load();
}

// Gives each tile the label `labelOf(tile)`, if that is one.
export function give(labelOf, tiles = targets()) {
  if (state.isLoading) return;
  if (tiles.some((tile) => !tile.isLoaded)) notify("A picture that has not appeared gets no label.");
  const id = newId(), chosen = tiles.filter((tile) => tile.isLoaded && labelOf(tile));
  if (!chosen.length) return;
  const body = chosen.map((tile) => ({ hash: tile.hash, label: labelOf(tile), picked: tile.picked, batch: tile.batch }));
  take({ id, kind: "label", path: `labels?step=${id}`, body }, chosen, (tile) => ({ label: labelOf(tile), batch: id, isSkipped: false }));
}

export const label = (name, tiles) => give(() => name, tiles);

// Takes the selection's guesses. Without a selection, takes the screenful's and goes on to the next.
export function accept() {
  const goesOn = !state.selected.length;
  give((tile) => tile.guess, acceptable());
  if (goesOn && !state.isLoading) load();
}

export function skip() {
  const chosen = targets().filter(isOpen), body = { hashes: chosen.map((tile) => tile.hash) };
  if (chosen.length) take({ id: newId(), kind: "skip", path: "skip", body }, chosen, () => ({ isSkipped: true }));
}

export function unskipAll() {
  put({ id: newId(), kind: "unskip", path: "unskip", body: {}, shown: {} });
  load();
}

export function undo() {
  const last = state.undoable.at(-1);
  if (!last) return;
  const shown = Object.fromEntries(last.tiles.filter(({ hash }) => last.hashes.includes(hash)).map(({ hash, batch }) => [hash, batch]));
  put({ id: newId(), kind: "undo", path: "undo", body: { batch: last.id, shown, unskip: last.kind === "skip" }, shown });
  keepUndoable(state.undoable.slice(0, -1));
  show(last.view, last.tiles, last.place);
  save();
}

// Returns a function that takes back what is done from now on: the steps, the selection, the cursor and the zoom.
export function checkpoint() {
  const { undoable, isZoomed } = state, [cursor, ...selected] = [current(), ...state.selected].map((tile) => tile?.hash);
  return () => {
    while (state.undoable.length && !undoable.includes(state.undoable.at(-1))) undo();
    const tileOf = (hash) => state.tiles.find((tile) => tile.hash === hash);
    if (tileOf(cursor)) update({ cursor: tileOf(cursor), selected: selected.map(tileOf).filter(Boolean), isZoomed });
  };
}
