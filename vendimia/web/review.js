// The review page. The server holds every label; this holds one screenful, the cursor, and what this tab can undo.

const $ = (selector, parent = document) => parent.querySelector(selector);
const NONE = document.body.dataset.none;
const UNDO_KEY = `undo ${document.body.dataset.name}`;
const percent = (share) => `${Math.round(100 * share)}%`;
const count = (number) => number.toLocaleString("en");

let tiles = []; // each also gets `saved` or `skipped`, and `seen` once it has been on the screen
let classes = [];
let view = null; // the class that is being gone through, or null for the queue
let prefix = ""; // that all classes share, such as "Grape___"
let cursor = 0;
let summaries = 0;
const selected = new Set();
const undoable = JSON.parse(sessionStorage.getItem(UNDO_KEY) ?? "[]");

const short = (name) => (name === NONE ? "none" : name.startsWith(prefix) ? name.slice(prefix.length) : name);

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

async function api(path, body) {
  const options = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(`/api/${path}`, options).catch(() => {
    throw new Error("Vendimia does not answer: check that `vendimia review` is still running.");
  });
  const answer = await response.json().catch(() => null);
  if (response.ok) return answer;
  throw new Error(answer?.error ?? `The request failed (${response.status}).`);
}

// Actions run one after another, so that fast typing cannot overtake a save. A failed one can be tried again, and
// cancels those that were typed before its failure showed.
let pending = Promise.resolve(), failures = 0;
function act(action) {
  const known = failures;
  pending = pending.then(async () => {
    if (failures !== known) return;
    $("#error").hidden = true;
    try {
      await action();
    } catch (error) {
      failures++;
      $("#error span").textContent = `${error.message} Labels with a tick are saved.`;
      $("#error button").onclick = () => act(action);
      $("#error").hidden = false;
      $("#zoom").close();
      $("#error button").focus();
    }
  });
}

// Screens

const columns = () => getComputedStyle($("#tiles")).gridTemplateColumns.split(" ").length;
const covered = () => parseInt(getComputedStyle(document.documentElement).scrollPaddingBottom); // by the fixed bars

function screenful() {
  const height = innerHeight - covered() - Math.max(0, $(".heading").getBoundingClientRect().bottom);
  return Math.min(120, columns() * Math.max(2, Math.floor(height / ($("#tiles").clientWidth / columns() + 45))));
}

async function load() {
  const poll = setInterval(showLoading, 500);
  $("#tiles").classList.add("stale");
  try {
    const query = new URLSearchParams({ count: screenful(), ...(view !== null && { label: view }) });
    const screen = await api(`screen?${query}`);
    showSummary(screen);
    show(screen.tiles);
    showEmpty(screen);
  } finally {
    clearInterval(poll);
    $("#loading").hidden = true;
    $("#tiles").classList.remove("stale");
  }
}

async function showLoading() {
  const event = await api("loading").catch(() => null);
  if (!event || !$("#tiles").classList.contains("stale")) return;
  $("#loading").hidden = tiles.length > 0 && event.done === event.total;
  $("#loading p").textContent = event.total ? `${event.text}: ${count(event.done)} of ${count(event.total)}` : event.text;
  setProgress($("#loading progress"), event);
}

function setProgress(bar, { done, total }) {
  if (total && done < total) bar.value = done / total;
  else bar.removeAttribute("value");
}

function showEmpty({ unlabelled, skipped, in_view }) {
  $("#empty").hidden = tiles.length > 0;
  const [title, text] = view !== null && in_view
    ? [`No more pictures look like ${view}`, in_view < unlabelled - skipped ? "Not among those in view now. Others come into view as you label." : "Go on with the queue, or with another class."]
    : unlabelled
      ? ["Only skipped pictures are left", "Retrain to put your labels to use."]
      : ["Every picture has a label", "Retrain to put them to use. Pictures that a later sort leaves unsure will appear here."];
  $("#empty h3").textContent = title;
  $("#empty p").textContent = text;
  Object.assign($("#empty button"), { hidden: !skipped, textContent: `Bring back the ${count(skipped)} skipped` });
}

function showSummary(summary) {
  summaries++;
  const { estimate, settled } = summary;
  $("#labelled").textContent = count(summary.labelled);
  $("#unlabelled").textContent = `${count(summary.unlabelled)} to go`;
  $("#accuracy").textContent = !estimate ? "Unknown" : estimate.count < 20 ? `${estimate.right} of ${estimate.count}` : percent(estimate.right / estimate.count);
  $("#accuracy").title = summary.accuracy;
  $("#interval").textContent = estimate ? `${percent(estimate.low)} to ${percent(estimate.high)}` : "";
  $("#basis").textContent = estimate
    ? `: the 95% interval from ${count(estimate.count)} drawn at random`
    : "Until some pictures drawn at random have a label";
  $("#settled").textContent = !summary.unlabelled ? "None to give" : settled === null ? "Too early to say" : settled ? "Have stopped helping" : "Still help";
  $("#settled").className = settled ? "right" : "";
  $("#advice").textContent = summary.unlabelled ? summary.advice : "";
  // The largest classes get the number keys, and keep them when another is added.
  const places = new Map(classes.map((each, place) => [each.name, place]));
  classes = summary.classes.filter((each) => each.name !== NONE);
  const size = (each) => (classes.length > 9 ? each.labelled + each.guessed : 0);
  classes.sort((a, b) => (places.get(a.name) ?? 1e9) - (places.get(b.name) ?? 1e9) || size(b) - size(a));
  const start = classes[0]?.name.match(/^.*?[\s_/:-]+/)?.[0];
  prefix = start && classes.every(({ name }) => name.startsWith(start) && name !== start) ? start : "";
  $("#classes").replaceChildren(...classes.slice(0, 9).map((each, place) =>
    element("button", { onclick: () => label(each.name), tabIndex: -1 },
      element("kbd", {}, `${place + 1}`), element("span", {}, short(each.name)), element("small", {}, count(each.labelled)))));
  if (classes.length > 9) $("#classes").append(element("button", { onclick: findClass }, `All ${count(classes.length)} classes…`));
}

let summaryTimer;
function refreshSummary() {
  clearTimeout(summaryTimer);
  summaryTimer = setTimeout(async () => {
    const asked = ++summaries, summary = await api("screen?count=0").catch(() => null);
    if (summary && asked === summaries) showSummary(summary);
  }, 700);
}

// Only a picture that has been shown can be accepted.
let watcher;
function watch() {
  watcher?.disconnect();
  watcher = new IntersectionObserver((changes) => {
    for (const change of changes) if (change.intersectionRatio >= 0.6) change.target.tile.seen = true;
    paint();
  }, { threshold: 0.6, rootMargin: `0px 0px -${covered()}px 0px` });
}

function show(next, at = 0) {
  [tiles, cursor] = [next, at];
  selected.clear();
  watch();
  let run = 0;
  $("#tiles").replaceChildren(...tiles.map((tile, place) => {
    const figure = $("#tile").content.firstElementChild.cloneNode(true), image = $("img", figure);
    const isFirst = tile.guess !== tiles[place - 1]?.guess;
    figure.title = tile.guess;
    figure.dataset.heading = tile.guess === NONE ? "None of these" : short(tile.guess) || "No guess yet";
    figure.classList.toggle("first", isFirst);
    figure.classList.toggle("odd", (run += isFirst) % 2 === 0);
    figure.classList.toggle("last", tile.guess !== tiles[place + 1]?.guess);
    Object.assign(image, { tile, alt: tile.name, onload: () => watcher.observe(image), src: `/pictures/small/${tile.hash}` });
    image.onclick = (event) => select(place, event.shiftKey);
    image.ondblclick = zoom;
    figure.onpointermove = (event) => (event.movementX || event.movementY) && cursor !== place && moveTo(place, false);
    $(".zoom", figure).onclick = zoom;
    $(".second", figure).onclick = () => (moveTo(place, false), give([tile], (each) => each.second));
    return figure;
  }));
  $("#title").textContent = view === null ? "Most worth labelling" : `Guessed as ${view}`;
  $("#back").hidden = view === null;
  $("#empty").hidden = true;
  moveTo(cursor, cursor > 0);
}

const isOpen = (tile) => !tile.saved && !tile.skipped;
// A suspected label was a person's, so a screenful's key does not overrule it, nor a correction that is not saved.
const acceptable = () => tiles.filter((tile) => isOpen(tile) && tile.seen && tile.guess && tile.picked !== "suspected" && !tile.corrected);

function paint() {
  [...$("#tiles").children].forEach((figure, place) => {
    const tile = tiles[place], isSuspect = tile.picked === "suspected";
    const states = { current: place === cursor, selected: selected.has(tile), done: tile.saved, skipped: tile.skipped, doubtful: isSuspect || tile.is_doubtful };
    for (const [name, isOn] of Object.entries(states)) figure.classList.toggle(name, Boolean(isOn));
    figure.tabIndex = place === cursor ? 0 : -1;
    figure.ariaLabel = `${tile.name}: ${tile.saved ? `labelled ${tile.saved}` : describe(tile)}`;
    $(".label", figure).textContent = tile.saved ? `✓ ${short(tile.saved)}` : tile.skipped ? "Skipped" : isSuspect ? "Check" : tile.guess ? percent(tile.confidence) : "";
    Object.assign($(".second", figure), { hidden: !isOpen(tile) || !tile.second, textContent: `${isSuspect ? "keep" : "or"} ${short(tile.second)}`, title: tile.second });
  });
  const open = acceptable().length;
  $("#accept span").textContent = open ? `Accept ${open}` : "Next";
  for (const id of ["accept", "find", "none", "skip"]) $(`#${id}`).disabled = !tiles.length;
  $("#undo").disabled = !undoable.length;
  showDetail(tiles[cursor]);
}

function describe(tile) {
  return [tile.guess ? `${tile.guess}, ${percent(tile.confidence)}` : "No guess yet", tile.reason].filter(Boolean).join(": ");
}

let detailed;
function showDetail(tile) {
  $("#detail").hidden = !tile;
  if (!tile) return $("#zoom").close();
  $("#zoom p").textContent = tile.saved ? `✓ ${tile.saved}` : describe(tile);
  if ($("#zoom").open) Object.assign($("#zoom > img"), { alt: tile.name, src: `/pictures/large/${tile.hash}` });
  if (tile === detailed) return;
  detailed = tile;
  $("#guess").textContent = tile.guess ? `${tile.guess}, ${percent(tile.confidence)}` : "No guess yet";
  $("#reason").textContent = tile.reason && `· ${tile.reason}`;
  $("#file").textContent = tile.name;
  for (const strip of document.querySelectorAll(".nearest")) {
    const figures = tile.nearest.map(({ hash, label }) =>
      element("figure", { title: label }, element("img", { src: `/pictures/small/${hash}`, alt: "" }), element("figcaption", {}, short(label))));
    strip.replaceChildren(element("small", {}, figures.length ? "The nearest labelled pictures" : "Its nearest labelled pictures will appear here."), ...figures);
  }
}

function moveTo(place, scroll = true) {
  cursor = Math.max(0, Math.min(place, tiles.length - 1));
  paint();
  if (!$("dialog[open]")) $("#tiles").children[cursor]?.focus({ preventScroll: !scroll });
}

function select(place, extend) {
  const from = tiles.findLastIndex((tile) => tile === [...selected].at(-1));
  if (extend && from >= 0) tiles.slice(Math.min(from, place), Math.max(from, place) + 1).forEach((tile) => selected.add(tile));
  else if (!selected.delete(tiles[place]) && tiles[place]) selected.add(tiles[place]);
  moveTo(place, false);
}

function zoom() {
  if ($("#zoom").open) $("#zoom").close();
  else if (tiles.length) $("#zoom").showModal();
  paint();
}

// Labels

function remember(entry) {
  undoable.push(entry);
  undoable.splice(0, undoable.length - 30);
  sessionStorage.setItem(UNDO_KEY, JSON.stringify(undoable));
}

// The selection, or else the picture under the cursor, which then moves on.
function taken() {
  const chosen = selected.size ? [...selected] : tiles.slice(cursor, cursor + 1);
  selected.clear();
  const next = tiles.findIndex((tile, place) => place > cursor && isOpen(tile) && !chosen.includes(tile));
  if (next >= 0 && (chosen.includes(tiles[cursor]) || !isOpen(tiles[cursor]))) moveTo(next);
  return chosen;
}

const label = (name) => give(taken(), () => name);

function give(chosen, labelOf) {
  const shown = tiles, named = chosen.filter(labelOf);
  for (const tile of named) tile.corrected = true;
  act(async () => {
    if (tiles !== shown) return; // typed ahead, for a screen that has gone
    if (named.length) await save(named, labelOf);
    await finish(false);
  });
}

async function save(chosen, labelOf) {
  const before = { view, cursor: tiles.indexOf(chosen[0]), tiles: structuredClone(tiles) };
  const answers = chosen.map((tile) => ({ hash: tile.hash, label: labelOf(tile), picked: tile.picked, batch: tile.batch }));
  const { batch, labels, overtaken } = await api("labels", answers);
  for (const tile of chosen) {
    const now = overtaken[tile.hash] ?? { label: labels[tile.hash], batch };
    Object.assign(tile, { saved: now.label, batch: now.batch, skipped: !now.label });
  }
  if (batch) remember({ ...before, batch });
  const kept = Object.keys(overtaken).length, gone = chosen.filter((tile) => tile.skipped).length;
  $("#saved").textContent = `Saved ${Object.keys(labels).length}.` + (kept ? ` ${kept} had been labelled elsewhere, and keep that label.` : "")
    + (gone ? ` ${gone} could not be saved, as their files have moved or changed.` : "");
}

async function finish(goOn) {
  paint();
  if (goOn || !tiles.some(isOpen)) await load();
  else refreshSummary();
}

function accept() {
  // What is typed or saved before this key's turn comes is no longer open.
  const shown = tiles, visible = acceptable();
  act(async () => {
    if (tiles !== shown) return;
    const open = visible.filter(isOpen);
    if (open.length) await save(open, (tile) => tile.guess);
    await finish(true);
  });
}

function skip() {
  const shown = tiles, chosen = taken().filter(isOpen), hashes = chosen.map((tile) => tile.hash);
  act(async () => {
    if (tiles !== shown || !chosen.length) return;
    await api("skip", { hashes });
    remember({ view, cursor: tiles.indexOf(chosen[0]), tiles: structuredClone(tiles), hashes });
    for (const tile of chosen) tile.skipped = true;
    $("#saved").textContent = `Skipped ${chosen.length}.`;
    await finish(false);
  });
}

function undo() {
  act(async () => {
    const last = undoable.at(-1);
    if (!last) return;
    await (last.batch ? api("undo", { batch: last.batch }) : api("unskip", { hashes: last.hashes }));
    undoable.pop();
    sessionStorage.setItem(UNDO_KEY, JSON.stringify(undoable));
    view = last.view;
    show(last.tiles.map((tile) => ({ ...tile, corrected: false })), last.cursor);
    $("#saved").textContent = "Undone.";
    refreshSummary();
  });
}

function goTo(name) {
  act(() => ((view = name), load()));
}

// The search among classes

function pick(title, options, choose, allowNew) {
  const input = $("#search"), plain = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
  let matches = [], active = 0;
  const done = (match) => ($("#picker").close(), choose(match.name));
  const draw = () => {
    $("#matches").replaceChildren(...matches.map((match, place) =>
      element("div", { id: `match-${place}`, role: "option", ariaSelected: `${place === active}`, onclick: () => done(match) },
        element("span", {}, match.text ?? match.name), element("small", {}, match.note ?? ""))));
    if (!matches.length) $("#matches").append(element("p", { className: "note" }, "No class has that in its name."));
    input.setAttribute("aria-activedescendant", `match-${active}`);
    $(`#match-${active}`)?.scrollIntoView({ block: "nearest" });
  };
  input.oninput = () => {
    const typed = input.value.trim(), key = plain(typed), rank = ({ name }) => (plain(name) === key ? 0 : plain(name).startsWith(key) ? 1 : 2);
    matches = options.filter(({ name }) => key.split(/\s+/).every((word) => plain(name).includes(word))).sort((a, b) => rank(a) - rank(b));
    if (allowNew && typed && !options.some(({ name }) => name.toLowerCase() === typed.toLowerCase())) matches.push({ name: typed, text: `New class: ${typed}` });
    active = 0;
    draw();
  };
  input.onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.isComposing || (!step && event.key !== "Enter") || !matches.length) return;
    event.preventDefault();
    event.stopPropagation();
    if (!step) return done(matches[active]);
    active = (active + step + matches.length) % matches.length;
    draw();
  };
  $("#picker-title").textContent = title;
  input.value = "";
  $("#picker").showModal();
  input.oninput();
}

function findClass() {
  if (!tiles.length) return;
  const options = classes.map(({ name, labelled }) => ({ name, note: `${count(labelled)} labelled` }));
  pick(`Label ${selected.size > 1 ? `${selected.size} pictures` : "it"} as, or name a new class`, [...options, { name: NONE }], label, true);
}

function browse() {
  const options = classes.toSorted((a, b) => b.guessed - a.guessed).map(({ name, guessed }) => ({ name, note: `${count(guessed)} guessed` }));
  pick("Go through the pictures guessed as", [...options, { name: NONE }], goTo, false);
}

// The run

async function followRun(state) {
  const box = $("#run-state"), wasRunning = $("#run").disabled, isRunning = state.status === "running";
  box.hidden = state.status === "idle";
  box.className = `verdict ${{ running: "busy", done: state.is_champion ? "good" : "warning", failed: "failure" }[state.status]}`;
  $("strong", box).textContent = { running: "Retraining. You can go on labelling.", done: "Retrained.", failed: "The run failed." }[state.status];
  $("span", box).textContent = state.text + (state.total ? `: ${count(state.done)} of ${count(state.total)}` : "");
  $("small", box).textContent = state.headline.slice(1, 2).join(" ");
  $("progress", box).hidden = !isRunning;
  $(".dismiss", box).hidden = $("#run").disabled = isRunning;
  setProgress($("progress", box), state);
  const lost = (error) => ({ status: "failed", text: error.message, headline: [] });
  if (isRunning) setTimeout(() => api("run").catch(lost).then(followRun), 500);
  else if (wasRunning) refreshSummary();
}

const retrain = () => $("#run").disabled || act(async () => followRun(await api("run", {})));

// Keys and buttons

const KEYS = {
  enter: accept,
  " ": () => select(cursor),
  "/": findClass,
  a: () => (tiles.forEach((tile) => isOpen(tile) && selected.add(tile)), paint()),
  escape: () => (selected.clear(), paint()),
  y: () => give(taken(), (tile) => tile.guess),
  e: () => give(taken(), (tile) => tile.second),
  n: () => label(NONE),
  0: () => label(NONE),
  s: skip,
  u: undo,
  z: zoom,
  c: browse,
  q: () => goTo(null),
  r: retrain,
};

addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase(), step = { arrowleft: -1, arrowright: 1, arrowup: -columns(), arrowdown: columns() }[key];
  const isZoomed = $("#zoom").open, pressesButton = ["enter", " "].includes(key) && event.target.matches("button");
  if ($("#picker").open || event.altKey || pressesButton || (isZoomed && ["enter", "escape"].includes(key))) return;
  let action = /^[1-9]$/.test(key) ? classes[key - 1] && (() => label(classes[key - 1].name)) : KEYS[key];
  if (event.ctrlKey || event.metaKey) action = key === "z" && undo;
  else if (step && tiles.length) {
    action = () => {
      if (event.shiftKey) selected.add(tiles[cursor]);
      moveTo(cursor + step);
      if (event.shiftKey) (selected.add(tiles[cursor]), paint());
    };
  }
  if (!action) return;
  event.preventDefault();
  if (step || !event.repeat) action(); // a key that is held down must not accept screen after screen
});

const BUTTONS = { accept, find: findClass, none: KEYS.n, skip, undo, browse, back: KEYS.q, run: retrain };
for (const [id, action] of Object.entries(BUTTONS)) $(`#${id}`).onclick = () => (moveTo(cursor, false), action());
$("#empty button").onclick = () => act(async () => (await api("unskip", {}), load()));
$("#run-state .dismiss").onclick = () => ($("#run-state").hidden = true);
$("#zoom .dismiss").onclick = zoom;
for (const dialog of document.querySelectorAll("dialog")) {
  dialog.onclose = () => $("#error").hidden && moveTo(cursor);
  dialog.onclick = (event) => event.target === dialog && dialog.close();
}

paint();
act(async () => {
  api("run").then((state) => state.status === "running" && followRun(state), () => {});
  await load();
});
