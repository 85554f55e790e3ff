// A double click, tap or Enter acts once. Its second half would otherwise hit the next picture, the next screenful, or
// whatever the first half uncovered.

const DOUBLE_MS = 500, DOUBLE_PX = 16;

let last = null, wasDropped = false;

function drop(event) {
  event.preventDefault();
  event.stopPropagation();
}

const isSoonAfterLast = () => last !== null && performance.now() - last.time < DOUBLE_MS;

function onClick(event) {
  if (!event.detail) return; // a key pressed the button
  const control = event.target.closest("button") ?? event.target;
  const isAgain = isSoonAfterLast() && (control === last.control || Math.hypot(event.x - last.x, event.y - last.y) < DOUBLE_PX);
  // On a picture and in a text field, a double click has a meaning of its own.
  wasDropped = isAgain && !(control === last.control && control.matches(".tile img, input"));
  last = { control: wasDropped ? last.control : control, x: event.x, y: event.y, time: performance.now() };
  if (wasDropped) drop(event);
}

function onKey(event) {
  if (event.key === "Enter" && isSoonAfterLast() && last.key === "Enter") drop(event);
  last = { key: event.key, time: performance.now() };
}

export function ignoreDoubles() {
  addEventListener("click", onClick, true);
  addEventListener("dblclick", (event) => wasDropped && drop(event), true);
  addEventListener("keydown", onKey, true);
}
