// Tells a word from a row of commands, as both are typed on the same keys.
//
// A key acts at once. If the next shows that it began a word, it is taken back, and the word goes to the search. A key
// whose action cannot be taken back waits until no word can follow.

import { checkpoint } from "./actions.js";
import { findClass, startsName } from "./search.js";

const WORD_MS = 400; // two letters closer than this are a word
const NAME_MS = 1000; // and so are two keys closer than this, if they spell the start of a class's name

let keys = [], waiting = null, timer;

const hasLetter = (text) => /\p{L}/u.test(text);
const textOf = (some) => some.map((key) => key.character).join("");

// The last of the keys, if they are the start of a word.
function word() {
  for (let start = 0; start < keys.length - 1; start++) {
    const text = textOf(keys.slice(start));
    if (hasLetter(text) && startsName(text)) return keys.slice(start);
  }
  const last = keys.at(-1);
  if (!hasLetter(last.character)) return [];
  // One letter again and again is a row of commands, but a word may start with two of it.
  const leadsOn = (back) => hasLetter(keys.at(-back)?.character ?? "") && keys.at(1 - back).time - keys.at(-back).time < WORD_MS;
  if (leadsOn(2) && keys.at(-2).character.toLowerCase() !== last.character.toLowerCase()) return keys.slice(leadsOn(3) ? -3 : -2);
  return last.action ? [] : [last];
}

function doWaiting() {
  const action = waiting;
  waiting = null;
  action?.();
}

// No word can follow: time has passed, or the person has turned to something else.
export function endTyping() {
  clearTimeout(timer);
  keys = [];
  doWaiting();
}

export function type(character, action, { waits }) {
  const key = { character, action, time: performance.now() };
  keys.push(key);
  const typed = word();
  if (typed.length > 1) waiting = null;
  doWaiting();
  if (typed.length) {
    endTyping();
    typed[0].takeBack?.();
    return findClass(textOf(typed));
  }
  key.takeBack = checkpoint();
  if (waits) waiting = action;
  else action?.();
  clearTimeout(timer);
  timer = setTimeout(endTyping, startsName(character) ? NAME_MS : WORD_MS);
}
