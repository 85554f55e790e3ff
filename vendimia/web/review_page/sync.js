// Keeping the page in step with the server: screenfuls, figures, and what became of each step.

import { counted } from "./dom.js";
import { collect, send } from "./outbox.js";
import { api } from "./server.js";
import { isOpen, notify, state, STORE, update } from "./state.js";
import { screenful } from "./tiles.js";

const RETRY_MS = 2000, SUMMARY_DELAY_MS = 700, PROGRESS_MS = 500;
let screens = 0, summaries = 0, summaryTimer; // the counts tell an answer that a later request has outdated
let savedInRow = 0; // labels, since the outbox was last empty

export function keepUndoable(undoable) {
  sessionStorage.setItem(`${STORE} undo`, JSON.stringify(undoable));
  update({ undoable });
}

// Shows these tiles, in place of any that are still being loaded.
export function show(view, tiles, place = 0) {
  screens++;
  const cursor = tiles[place] ?? null, isZoomed = state.isZoomed && cursor !== null;
  update({ view, tiles, cursor, isZoomed, pointed: null, selected: [], isLoading: false, loadProgress: null });
}

// Replaces the screenful, once every step is saved. If that fails, the screenful stays until the person asks again, so
// that it never changes under their hands.
export async function load(view = state.view) {
  const asked = ++screens, isWanted = () => asked === screens && state.isLoading;
  const poll = setInterval(async () => {
    const loadProgress = await api("loading").catch(() => null);
    if (isWanted()) update({ loadProgress });
  }, PROGRESS_MS);
  update({ isLoading: true });
  try {
    await send(takeAnswer);
    const query = new URLSearchParams({ count: screenful(), ...(view !== null && { label: view }) });
    const { tiles, ...summary } = await api(`screen?${query}`);
    if (!isWanted()) return;
    summaries++;
    update({ summary, problem: "" });
    show(view, tiles);
  } catch (error) {
    if (isWanted()) update({ problem: error.message, isLoading: false, loadProgress: null });
  } finally {
    clearInterval(poll);
  }
}

// Sends the steps that wait, and then brings the figures up to date.
export async function save() {
  try {
    const hadSteps = state.outbox.length > 0;
    await send(takeAnswer);
    if (hadSteps) update({ problem: "" });
    clearTimeout(summaryTimer);
    summaryTimer = setTimeout(refreshSummary, SUMMARY_DELAY_MS);
  } catch (error) {
    update({ problem: error.message });
  }
}

export async function refreshSummary() {
  const asked = ++summaries, summary = await api("screen?count=0").catch(() => null);
  if (summary && asked === summaries) update({ summary, ...(!state.outbox.length && { problem: "" }) });
}

export const tryAgain = () => (state.tiles.some(isOpen) ? save() : load());

// For as long as the page is open, tries again what has failed, and sends what other tabs have left.
export async function keepTrying() {
  collect();
  if (!state.isLoading && (state.problem || state.outbox.length)) await (state.tiles.length ? save() : load());
  setTimeout(keepTrying, RETRY_MS);
}

// A step's `shown` has the batch that the page shows for each of its pictures. Where the store turns out to differ, every
// tile that still shows that batch is corrected, also on the screens that an undo brings back.
function takeAnswer(step, { labels = {}, overtaken = {}, refusal }) {
  const lost = step.kind === "label" ? Object.keys(step.shown).filter((hash) => !labels[hash] && !overtaken[hash]) : [];
  for (const tile of [state, ...state.undoable].flatMap((screen) => screen.tiles)) {
    if (step.shown[tile.hash] !== tile.batch) continue;
    if (labels[tile.hash]) tile.label = labels[tile.hash];
    if (lost.includes(tile.hash)) Object.assign(tile, { label: "", isSkipped: true });
    Object.assign(tile, overtaken[tile.hash]);
  }
  keepUndoable(state.undoable);

  const kept = Object.values(overtaken);
  if (kept.length) {
    const which = kept.length === 1 ? `keeps the label ${kept[0].label}` : "keep those labels";
    const start = step.kind === "undo" ? "Not undone" : "Not saved";
    notify(`${start}: ${counted(kept.length, "picture")} had been labelled elsewhere, and ${which}.`);
  }
  if (lost.length) notify(`Not saved: ${counted(lost.length, "label")}. ${refusal ?? "The files have moved or changed."}`);

  savedInRow += Object.keys(labels).length;
  const outcomes = {
    label: `Saved ${savedInRow}.`,
    skip: `Skipped ${Object.keys(step.shown).length}.`,
    undo: kept.length ? `${counted(kept.length, "label")} not undone.` : "Undone.",
  };
  update({ outcome: outcomes[step.kind] ?? "" });
  if (!state.outbox.length) savedInRow = 0;
}
