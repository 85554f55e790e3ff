// The mouse and touch.

import { accept, label, moveTo, select, skip, undo, unskipAll, unzoom, zoom } from "./actions.js";
import { $ } from "./dom.js";
import { retrain } from "./run.js";
import { browse, findClass } from "./search.js";
import { NONE, state, update } from "./state.js";
import { load, tryAgain } from "./sync.js";
import { focusCursor, tileOf } from "./tiles.js";
import { endTyping } from "./typing.js";

const STILL_PX = 8, REST_MS = 200; // a mouse rests when it stays this close to one spot for this long

// What a click does, by the selector of what was clicked.
const CLICKS = {
  ".tile .zoom": (node) => zoom(tileOf(node)),
  ".tile .second": (node) => {
    const tile = tileOf(node);
    moveTo(tile);
    label(tile.second, [tile]);
  },
  ".tile": (node, event) => select(tileOf(node), event.shiftKey),
  "#classes button": (node) => label(node.value),
  "#accept": accept,
  "#find, #all-classes": () => findClass(),
  "#none": () => label(NONE),
  "#skip": skip,
  "#undo": undo,
  "#browse": browse,
  "#back": () => load(null),
  "#unskip": unskipAll,
  "#run": retrain,
  "#run-state .dismiss": () => update({ run: { status: "idle" } }),
  "#notice .dismiss": () => update({ notices: [] }),
  "#error button": tryAgain,
  "#zoom .dismiss": unzoom,
};

function onClick(event) {
  const selector = Object.keys(CLICKS).find((each) => event.target.closest(each));
  if (selector) CLICKS[selector](event.target.closest(selector), event);
  else if (event.target.matches("dialog")) event.target.close();
  if (selector && !$("dialog[open]")) focusCursor(false);
}

let spot = { x: 0, y: 0 }, restTimer;

// The picture under the mouse is the current one while the mouse is on it, and stays so only if the mouse rested there.
// So neither the way to a button nor a tremor changes where a label goes.
function onMove(event) {
  if (event.pointerType === "touch") return;
  const hasMoved = event.type === "wheel" || Math.hypot(event.x - spot.x, event.y - spot.y) > STILL_PX;
  if (!hasMoved && !state.pointed) return;
  if (hasMoved) endTyping();
  const tile = tileOf(document.elementFromPoint(event.x, event.y) ?? document.body); // none behind a dialog
  if (!hasMoved && tile === state.pointed) return;
  spot = { x: event.x, y: event.y };
  clearTimeout(restTimer);
  restTimer = setTimeout(() => state.pointed && update({ cursor: state.pointed }), REST_MS);
  if (tile !== state.pointed) update({ pointed: tile });
}

export function listenToPointer() {
  addEventListener("click", onClick);
  // The focus stays where the keys are meant to go: a button would be pressed again by Enter, and the search go deaf.
  addEventListener("mousedown", (event) => event.target.closest("button, #picker") && !event.target.matches("input") && event.preventDefault());
  addEventListener("dblclick", (event) => event.target.matches(".tile img") && zoom(tileOf(event.target)));
  for (const kind of ["pointermove", "wheel"]) addEventListener(kind, onMove, { passive: true });
  // A scroll brings another picture under a mouse that is still. So does a new screenful, which `pointed` does not follow.
  addEventListener("pointerover", (event) => state.pointed && onMove(event));
  $("#tiles").addEventListener("pointerleave", () => update({ pointed: null }));
  $("#zoom").addEventListener("close", () => $("#zoom").open || unzoom());
}
