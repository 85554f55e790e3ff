// Finding and making elements, and writing numbers.

export const $ = (selector, parent = document) => parent.querySelector(selector);
export const percent = (share) => `${Math.round(100 * share)}%`;
export const count = (number) => number.toLocaleString("en");
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function setProgress(bar, { done, total }) {
  if (total && done < total) bar.value = done / total;
  else bar.removeAttribute("value");
}

const drawn = new WeakMap();

// Whether an element is yet to be drawn from these values. One that is drawn again needlessly can lose a click.
export function isOutdated(node, ...values) {
  const before = drawn.get(node);
  drawn.set(node, values);
  return before?.length !== values.length || values.some((value, place) => value !== before[place]);
}
