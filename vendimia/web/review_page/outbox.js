// Steps (labels, skips and undos) on their way to the server.
//
// A step is in the browser's storage before the page shows it, and leaves only when the server has answered. Any tab of
// this data set sends all that it finds there, in order. The server takes a step once, however often it arrives.

import { api } from "./server.js";
import { state, STORE, update } from "./state.js";

const PREFIX = `${STORE} step `; // a key for each step, so that tabs cannot overwrite each other's
const TIMEOUT_MS = 30_000;

export const newId = () => Array.from(crypto.getRandomValues(new Uint8Array(8)), (byte) => byte.toString(16).padStart(2, "0")).join("");

// Takes in the steps of other tabs, open or closed. This tab's own stay until it has had their answers itself.
export function collect() {
  const known = new Set(state.outbox.map((step) => PREFIX + step.id));
  const found = Object.entries(localStorage).filter(([key]) => key.startsWith(PREFIX) && !known.has(key));
  if (!found.length) return;
  const steps = [...state.outbox, ...found.map(([, text]) => JSON.parse(text))];
  update({ outbox: steps.sort((a, b) => a.order - b.order) });
}

// A step has an `id`, the `path` and `body` of its request, and whatever else is needed to read the answer.
export function put(step) {
  collect();
  const ordered = { ...step, order: (state.outbox.at(-1)?.order ?? 0) + 1 };
  localStorage.setItem(PREFIX + step.id, JSON.stringify(ordered));
  update({ outbox: [...state.outbox, ordered] });
}

let sending = null;

async function sendAll(onAnswer) {
  try {
    for (; state.outbox.length; collect()) {
      const [step] = state.outbox;
      const answer = await api(step.path, step.body, AbortSignal.timeout(TIMEOUT_MS)).catch((error) => {
        if (error.isFinal) return { refusal: error.message };
        throw error;
      });
      localStorage.removeItem(PREFIX + step.id);
      update({ outbox: state.outbox.filter((each) => each !== step) });
      onAnswer(step, answer ?? {});
    }
  } finally {
    sending = null;
  }
}

// Sends every step, and calls `onAnswer(step, answer)` for each. Rejects at the first that must be tried again.
export async function send(onAnswer) {
  collect();
  if (state.outbox.length) await (sending ??= sendAll(onAnswer));
}
