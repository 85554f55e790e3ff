// The keyboard.

import { accept, give, label, moveBy, moveTo, select, selectAll, selectNone, skip, undo, unzoom, zoom } from "./actions.js";
import { $ } from "./dom.js";
import { retrain } from "./run.js";
import { browse, findClass } from "./search.js";
import { current, NONE, state } from "./state.js";
import { load } from "./sync.js";
import { columns } from "./tiles.js";
import { endTyping, type } from "./typing.js";

// Keys that start no word.
const CONTROLS = {
  enter: () => (state.isZoomed ? unzoom() : accept()),
  escape: () => (state.isZoomed ? unzoom() : selectNone()),
  " ": () => (state.isZoomed ? unzoom() : select(current())),
  "/": () => findClass(),
};
// Keys that may start a word: those that can be taken back or change nothing, and those that must wait.
const AT_ONCE = {
  ...Object.fromEntries([..."123456789"].map((key, place) => [key, () => label(state.summary?.keys[place])])),
  0: () => label(NONE),
  n: () => label(NONE),
  y: () => give((tile) => tile.guess),
  e: () => give((tile) => tile.second),
  s: skip,
  a: selectAll,
  z: () => (state.isZoomed ? unzoom() : zoom(current())),
  c: browse,
};
const AFTER_A_PAUSE = { u: undo, q: () => load(null), r: retrain };

function onKey(event) {
  const key = event.key.toLowerCase(), step = { arrowleft: -1, arrowright: 1, arrowup: -columns(), arrowdown: columns() }[key];
  const pressesButton = ["enter", " "].includes(key) && event.target.matches("button");
  const hasControl = event.ctrlKey || event.metaKey, isCharacter = [...event.key].length === 1;
  const isOurs = hasControl ? key === "z" && !event.shiftKey : step || isCharacter || key in CONTROLS;
  if (!isOurs || $("#picker").open || event.altKey || pressesButton) return;
  event.preventDefault();
  if (event.repeat && !step) return; // a key that is held down must not label picture after picture
  if (state.pointed) moveTo(state.pointed);
  if (isCharacter && !hasControl && !(key in CONTROLS)) {
    return type(event.key, AT_ONCE[key] ?? AFTER_A_PAUSE[key], { waits: key in AFTER_A_PAUSE });
  }
  endTyping();
  if (hasControl) undo();
  else if (step) moveBy(step, event.shiftKey);
  else CONTROLS[key]();
}

export function listenToKeys() {
  addEventListener("keydown", onKey);
  for (const kind of ["pointerdown", "pagehide"]) addEventListener(kind, endTyping, true);
}
