// Draws what surrounds the pictures: the figures, the classes' buttons, the footer and the messages.

import { $, count, counted, element, isOutdated, percent, setProgress } from "./dom.js";
import { acceptable, classes, short, state, targets } from "./state.js";
import { thumbnail } from "./tiles.js";

const THUMBNAILS = 3;

function drawFigures({ estimate, settled, labelled, unlabelled, accuracy, advice }) {
  $("#labelled").textContent = count(labelled);
  $("#unlabelled").textContent = `${count(unlabelled)} to go`;
  $("#accuracy").textContent = !estimate ? "Unknown" : estimate.count < 20 ? `${estimate.right} of ${estimate.count}` : percent(estimate.right / estimate.count);
  $("#accuracy").title = accuracy;
  $("#interval").textContent = estimate ? `${percent(estimate.low)} to ${percent(estimate.high)}` : "";
  $("#basis").textContent = estimate
    ? `: the 95% interval from ${count(estimate.count)} drawn at random`
    : "Until some pictures drawn at random have a label";
  $("#settled").textContent = !unlabelled ? "None to give" : settled === null ? "Too early to say" : settled ? "Have stopped helping" : "Still help";
  $("#settled").className = settled ? "right" : "";
  $("#advice").textContent = unlabelled ? advice : "";
}

// A key that has no class leaves a gap, so that the buttons stay put too.
function drawClasses({ keys }) {
  const list = $("#classes"), all = classes();
  keys.forEach((name, place) => {
    const button = list.children[place]
      ?? list.appendChild(element("button", { tabIndex: -1 }, element("kbd", {}, `${place + 1}`), element("span"), element("small")));
    Object.assign(button, { value: name, title: name, disabled: !name });
    $("span", button).textContent = short(name);
    $("small", button).textContent = count(all.find((each) => each.name === name)?.labelled ?? 0);
  });
  Object.assign($("#all-classes"), { hidden: all.length <= keys.length, textContent: `All ${count(all.length)} classes…` });
}

function emptyWords({ unlabelled, skipped, in_view }) {
  if (state.view !== null && in_view) {
    const next = in_view < unlabelled - skipped ? "Not among those in view now. Others come into view as you label." : "Go on with the queue, or with another class.";
    return [`No more pictures look like ${state.view}`, next];
  }
  if (unlabelled) return ["Only skipped pictures are left", "Retrain to put your labels to use."];
  return ["Every picture has a label", "Retrain to put them to use. Pictures that a later sort leaves unsure will appear here."];
}

function drawWithoutTiles({ summary, tiles, isLoading, loadProgress: event }) {
  $("#loading").hidden = !isLoading || (tiles.length > 0 && event?.done === event?.total);
  if (event) {
    $("#loading p").textContent = event.total ? `${event.text}: ${count(event.done)} of ${count(event.total)}` : event.text;
    setProgress($("#loading progress"), event);
  }
  $("#empty").hidden = !summary || isLoading || tiles.length > 0;
  if ($("#empty").hidden) return;
  [$("#empty h3").textContent, $("#empty p").textContent] = emptyWords(summary);
  Object.assign($("#unskip"), { hidden: !summary.skipped, textContent: `Bring back the ${count(summary.skipped)} skipped` });
}

// Says in words and thumbnails where a label would go.
export function drawTargets(node, tiles) {
  if (!isOutdated(node, ...tiles)) return;
  const words = tiles.length > 1 ? `Labels go to these ${tiles.length}` : tiles.length ? "Labels go to this one" : "No picture to label";
  node.replaceChildren(...tiles.slice(0, THUMBNAILS).map(thumbnail), element("span", {}, words));
}

function drawFooter({ tiles, selected, undoable }) {
  const open = acceptable().length;
  $("#accept span").textContent = open || selected.length ? `Accept ${open}` : "Next";
  $("#accept").disabled = selected.length ? !open : !tiles.length;
  for (const id of ["find", "none", "skip"]) $(`#${id}`).disabled = !tiles.length;
  $("#undo").disabled = !undoable.length;
  drawTargets($("#target"), targets());
}

// How many pictures the waiting steps change. A step and its undo cancel out.
function changesIn(outbox) {
  const undoes = (undo, step) => undo.kind === "undo" && undo.body.batch === step.id;
  const standing = outbox.filter((step) => !outbox.some((other) => undoes(other, step) || undoes(step, other)));
  return standing.reduce((sum, step) => sum + Object.keys(step.shown).length, 0);
}

function drawMessages({ outbox, problem, notices, outcome }) {
  const changes = changesIn(outbox);
  const status = !outbox.length ? outcome : changes && problem ? `${count(changes)} not saved yet.` : "Saving…";
  for (const node of [$("#saved"), $("#zoom-saved")]) {
    if (isOutdated(node, status)) node.textContent = status;
    node.classList.toggle("wrong", Boolean(changes && problem));
  }
  const kept = changes ? ` This browser keeps ${counted(changes, "change")}, and saves ${changes === 1 ? "it" : "them"} as soon as it can.` : "";
  $("#error").hidden = !problem;
  if (isOutdated($("#error span"), problem, kept)) $("#error span").textContent = problem + kept;
  $("#notice").hidden = !notices.length;
  if (isOutdated($("#notice"), notices)) $("#notice span").textContent = notices.join(" ");
}

export function drawPanels() {
  if (state.summary && isOutdated($("header"), state.summary)) {
    drawFigures(state.summary);
    drawClasses(state.summary);
  }
  $("#title").textContent = state.view === null ? "Most worth labelling" : `Guessed as ${state.view}`;
  $("#back").hidden = state.view === null;
  drawWithoutTiles(state);
  drawFooter(state);
  drawMessages(state);
}
