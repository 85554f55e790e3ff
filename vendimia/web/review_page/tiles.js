// Draws the screenful of pictures, the details of the current one, and the zoom.

import { $, element, isOutdated, percent } from "./dom.js";
import { pictureUrl } from "./server.js";
import { current, isOpen, isSuspect, isWaiting, NONE, short, state, targets, update } from "./state.js";

const grid = $("#tiles");
const MAX_TILES = 120, CAPTIONS_PX = 45, SEEN_SHARE = 0.6;

export const columns = () => getComputedStyle(grid).gridTemplateColumns.split(" ").length;
const covered = () => parseInt(getComputedStyle(document.documentElement).scrollPaddingBottom); // by the fixed bars

// How many tiles fit the window.
export function screenful() {
  const height = innerHeight - covered() - Math.max(0, $(".heading").getBoundingClientRect().bottom);
  return Math.min(MAX_TILES, columns() * Math.max(2, Math.floor(height / (grid.clientWidth / columns() + CAPTIONS_PX))));
}

// The tile that an element is part of, or null.
export const tileOf = (node) => state.tiles[[...grid.children].indexOf(node.closest(".tile"))] ?? null;
export const figureOf = (tile) => grid.children[state.tiles.indexOf(tile)];
export const thumbnail = ({ hash }) => element("img", { src: pictureUrl("small", hash), alt: "" });

const guessOf = (tile) => (tile.guess ? `${tile.guess}, ${percent(tile.confidence)}` : "No guess yet");
const describe = (tile) => [guessOf(tile), tile.reason].filter(Boolean).join(": ");
const markOf = (tile) => `${isWaiting(tile) ? "…" : "✓"} ${short(tile.label)}`;

function caption(tile) {
  if (tile.label) return markOf(tile);
  if (tile.isSkipped) return "Skipped";
  if (isSuspect(tile)) return "Check";
  return tile.guess ? percent(tile.confidence) : "";
}

let watcher;

function build({ tiles }) {
  watcher?.disconnect();
  watcher = new IntersectionObserver((changes) => {
    for (const change of changes) if (change.intersectionRatio >= SEEN_SHARE && change.target.isConnected) tileOf(change.target).isSeen = true;
    update();
  }, { threshold: SEEN_SHARE, rootMargin: `0px 0px -${covered()}px 0px` });
  let run = 0;
  grid.replaceChildren(...tiles.map((tile, place) => {
    const figure = $("#tile").content.firstElementChild.cloneNode(true), image = $("img", figure);
    const isFirst = tile.guess !== tiles[place - 1]?.guess;
    if (isFirst) run++;
    figure.title = tile.guess;
    figure.dataset.heading = tile.guess === NONE ? "None of these" : short(tile.guess) || "No guess yet";
    figure.classList.toggle("first", isFirst);
    figure.classList.toggle("odd", run % 2 === 0);
    figure.classList.toggle("last", tile.guess !== tiles[place + 1]?.guess);
    image.onload = () => {
      tile.isLoaded = true;
      watcher.observe(image);
    };
    Object.assign(image, { alt: tile.name, src: pictureUrl("small", tile.hash) });
    return figure;
  }));
}

function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

function paint(tile, chosen) {
  const figure = figureOf(tile), second = $(".second", figure);
  const looks = {
    target: chosen.includes(tile),
    current: tile === current(),
    selected: state.selected.includes(tile),
    waiting: isWaiting(tile),
    done: tile.label && !isWaiting(tile),
    skipped: tile.isSkipped,
    doubtful: isSuspect(tile) || tile.is_doubtful,
  };
  for (const [name, isOn] of Object.entries(looks)) figure.classList.toggle(name, Boolean(isOn));
  figure.tabIndex = tile === state.cursor ? 0 : -1;
  figure.ariaLabel = `${tile.name}: ${tile.label ? `labelled ${tile.label}` : describe(tile)}`;
  setText($(".label", figure), caption(tile));
  setText(second, `${isSuspect(tile) ? "keep" : "or"} ${short(tile.second)}`);
  Object.assign(second, { hidden: !isOpen(tile) || !tile.second, title: tile.second });
}

function drawDetail(tile) {
  $("#guess").textContent = guessOf(tile);
  $("#reason").textContent = tile.reason && `· ${tile.reason}`;
  $("#file").textContent = tile.name;
  for (const strip of document.querySelectorAll(".nearest")) {
    const figures = tile.nearest.map((each) => element("figure", { title: each.label }, thumbnail(each), element("figcaption", {}, short(each.label))));
    const title = figures.length ? "The nearest labelled pictures" : "Its nearest labelled pictures will appear here.";
    strip.replaceChildren(element("small", {}, title), ...figures);
  }
}

function drawZoom(tile) {
  const dialog = $("#zoom");
  if (isOutdated(dialog, tile) && tile) {
    // An element goes on showing its old picture until the next has loaded, so each picture gets its own, small at first.
    const image = Object.assign(thumbnail(tile), { alt: tile.name }), src = pictureUrl("large", tile.hash);
    $("#zoom > img").replaceWith(image);
    element("img", { src, onload: () => (image.src = src) });
  }
  if (!tile) return dialog.close();
  $("#zoom-caption").textContent = tile.label ? markOf(tile) : describe(tile);
  if (!dialog.open) dialog.showModal();
}

export function drawTiles() {
  const chosen = targets(), tile = current();
  if (isOutdated(grid, state.tiles)) build(state);
  grid.classList.toggle("stale", state.isLoading);
  for (const each of state.tiles) paint(each, chosen);
  if (isOutdated($("#error"), state.problem) && !state.problem) {
    for (const image of grid.querySelectorAll("img")) if (image.complete && !image.naturalWidth) image.src = image.getAttribute("src");
  }
  $("#detail").hidden = !tile;
  if (tile && isOutdated($("#detail"), tile)) drawDetail(tile);
  drawZoom(state.isZoomed ? state.cursor : null);
  // The cursor is brought into view, unless the mouse put it there.
  if (isOutdated($("main"), state.cursor, state.isZoomed) && !$("dialog[open]")) focusCursor(!state.pointed);
}

export const focusCursor = (scroll) => figureOf(state.cursor)?.focus({ preventScroll: !scroll });
