// The search among classes: for a label, or for a class to go through.

import { label } from "./actions.js";
import { $, count, element } from "./dom.js";
import { drawTargets } from "./panels.js";
import { classes, NONE, state, targets } from "./state.js";
import { load } from "./sync.js";

const plain = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();

// Whether some word of a class's name starts with this text.
export function startsName(text) {
  const words = [NONE, ...classes().map(({ name }) => name)].flatMap((name) => plain(name).split(/[\s_]+/));
  return words.some((word) => word.startsWith(plain(text)));
}

function matching(options, typed) {
  const key = plain(typed), rank = ({ name }) => (plain(name) === key ? 0 : plain(name).startsWith(key) ? 1 : 2);
  return options.filter(({ name }) => key.split(/\s+/).every((word) => plain(name).includes(word))).sort((a, b) => rank(a) - rank(b));
}

// `start` is what was typed before the search opened. That may have been a slip, so Enter alone then makes no new class.
function pick({ title, options, choose, allowNew = false, start = "" }) {
  const input = $("#search");
  let matches = [], active = 0;
  const done = (match) => {
    $("#picker").close();
    choose(match.name);
  };
  const draw = () => {
    $("#matches").replaceChildren(...matches.map((match, place) =>
      element("div", { id: `match-${place}`, role: "option", ariaSelected: `${place === active}`, onclick: () => done(match) },
        element("span", {}, match.text ?? match.name), element("small", {}, match.note ?? ""))));
    if (!matches.length) $("#matches").append(element("p", { className: "note" }, "No class has that in its name."));
    input.setAttribute("aria-activedescendant", `match-${active}`);
    $(`#match-${active}`)?.scrollIntoView({ block: "nearest" });
  };
  input.oninput = () => {
    const typed = input.value.trim();
    matches = matching(options, typed);
    active = start && !matches.length ? -1 : 0;
    if (allowNew && typed && !options.some(({ name }) => name.toLowerCase() === typed.toLowerCase())) {
      matches.push({ name: typed, text: `New class: ${typed}`, note: active < 0 ? "↓, then Enter" : "" });
    }
    draw();
  };
  input.onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.isComposing || (!step && event.key !== "Enter")) return;
    event.preventDefault();
    event.stopPropagation();
    if (!step) return matches[active] && done(matches[active]);
    active = (active + step + matches.length) % matches.length;
    draw();
  };
  $("#picker-title").textContent = title;
  $("#picker").showModal();
  input.value = start;
  input.oninput();
}

export function findClass(start = "") {
  const tiles = targets(), options = [...classes().map(({ name, labelled }) => ({ name, note: `${count(labelled)} labelled` })), { name: NONE }];
  // The server does not know a class yet whose first label is still on its way.
  for (const tile of state.tiles) if (tile.label && !options.some(({ name }) => name === tile.label)) options.push({ name: tile.label });
  $("#picker-target").hidden = false;
  drawTargets($("#picker-target"), tiles);
  pick({ title: "Find a class, or name a new one", options, choose: (name) => label(name, tiles), allowNew: true, start });
}

export function browse() {
  const options = classes().toSorted((a, b) => b.guessed - a.guessed).map(({ name, guessed }) => ({ name, note: `${count(guessed)} guessed` }));
  $("#picker-target").hidden = true;
  pick({ title: "Go through the pictures guessed as", options: [...options, { name: NONE }], choose: load });
}
