// Starting a run, and showing how it goes.

import { $, count, isOutdated, setProgress } from "./dom.js";
import { api } from "./server.js";
import { state, update } from "./state.js";
import { refreshSummary, save } from "./sync.js";

const POLL_MS = 500;
const failed = (error) => ({ status: "failed", text: error.message, headline: [] });

function follow(run) {
  update({ run });
  if (run.status === "running") setTimeout(() => api("run").catch(failed).then(follow), POLL_MS);
  else refreshSummary();
}

// The run starts only when every label given so far is saved.
export async function retrain() {
  if (state.run.status === "running") return;
  update({ run: { status: "running", text: "Saving the labels", headline: [] } });
  await save();
  follow(state.outbox.length && state.problem ? failed(new Error("Some labels are not saved yet.")) : await api("run", {}).catch(failed));
}

export async function followEarlierRun() {
  const run = await api("run").catch(failed);
  if (run.status === "running") follow(run);
}

export function drawRun() {
  const { run } = state, box = $("#run-state"), isRunning = run.status === "running";
  if (!isOutdated(box, run)) return;
  box.hidden = run.status === "idle";
  $(".dismiss", box).hidden = $("#run").disabled = isRunning;
  if (box.hidden) return;
  box.className = `verdict ${{ running: "busy", done: run.is_champion ? "good" : "warning", failed: "failure" }[run.status]}`;
  $("strong", box).textContent = { running: "Retraining. You can go on labelling.", done: "Retrained.", failed: "The run failed." }[run.status];
  $("span", box).textContent = run.text + (run.total ? `: ${count(run.done)} of ${count(run.total)}` : "");
  $("small", box).textContent = run.headline.slice(1, 2).join(" ");
  $("progress", box).hidden = !isRunning;
  setProgress($("progress", box), run);
}
