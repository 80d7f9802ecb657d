// The card with a token's alternatives, and the ways to reach it: pointer, touch and keys.

import { areSame } from "./alignment.js";
import { byId, element } from "./dom.js";
import { exactly, percent } from "./probability.js";

const GAP = 8; // pixels between the card and its token, or the window's edge
const MIN_HEIGHT = 120; // pixels that a card needs to be worth scrolling
const MAX_SHARED_ROWS = 2; // alternatives for each token of a split character, so that four fit a phone
const SIGNS = { " ": "·", "\n": "↵", "\t": "⇥" };

const card = byId("inspector");
let inspected = null;

/** For each span of an answer, the tokens that spell it. */
export const tokensOf = new WeakMap();

/** The card is for the token under the pointer or the one with the focus, whichever moved last. */
export function watchTokens(scroller) {
  let [pointed, focused, isPointing] = [null, null, false];
  const spanOf = (target) => (tokensOf.has(target) ? target : null);
  const focus = (target) => {
    [pointed, focused, isPointing] = [null, spanOf(target), false];
    inspect(focused);
  };
  const point = ({ type, target, pointerType }) => {
    isPointing ||= type !== "pointerover"; // which also comes when the text moves under a pointer at rest
    if (!isPointing || pointerType === "touch" || target === pointed) return; // a tap gives the focus
    pointed = target;
    if (!card.contains(target)) inspect(spanOf(target) ?? focused);
  };
  for (const type of ["pointermove", "pointerover", "wheel"]) addEventListener(type, point);
  document.documentElement.addEventListener("pointerleave", point);
  addEventListener("focusin", ({ target }) => focus(target));
  addEventListener("focusout", () => focus(null));
  addEventListener("keydown", (event) => {
    if (event.key === "Escape") return inspect((focused = null));
    if (!spanOf(event.target)) return;
    if (focused !== event.target || isPointing) focus(event.target);
    moveFocus(event);
    scrollCard(event);
  });
  card.onmousedown = (event) => event.preventDefault(); // the token keeps the focus
  scroller.addEventListener("scroll", position);
  new ResizeObserver(position).observe(scroller);
}

/** A text is one stop for Tab, and the arrows move within it. */
function moveFocus(event) {
  const { target, key } = event;
  const spans = [...target.parentElement.querySelectorAll(".token")];
  const at = spans.indexOf(target);
  const next = spans[{ ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: spans.length - 1 }[key]];
  if (!next || event.altKey || event.metaKey) return;
  event.preventDefault();
  for (const span of spans) span.tabIndex = span === next ? 0 : -1;
  next.focus();
}

function scrollCard(event) {
  const direction = { ArrowUp: -1, PageUp: -1, ArrowDown: 1, PageDown: 1 }[event.key];
  if (!direction || !card.classList.contains("scrolls") || card.hidden) return;
  event.preventDefault();
  card.scrollTop += (direction * card.clientHeight) / 2;
}

function inspect(span) {
  if (span === inspected) return;
  inspected?.removeAttribute("aria-describedby");
  inspected = span;
  card.hidden = !span;
  if (!span) return;
  span.setAttribute("aria-describedby", card.id);
  const tokens = tokensOf.get(span);
  const isSplit = tokens.length > 1;
  card.replaceChildren(...tokens.map((token) => table(token, isSplit ? MAX_SHARED_ROWS : Infinity)));
  if (isSplit) card.prepend(element("p", "note", `${tokens.length} tokens make this character.`));
  card.scrollTop = 0;
  position();
}

function position() {
  if (!inspected) return;
  const token = [...inspected.getClientRects()].at(-1);
  if (!token) return inspect(null);
  const view = byId("scroller").getBoundingClientRect();
  card.hidden = inspected.getBoundingClientRect().top > view.bottom || token.bottom < view.top;
  if (card.hidden) return;

  const height = card.scrollHeight + 2 * card.clientTop;
  const { left, top, room = height } = findPlace(token, view, card.offsetWidth, height);
  card.style.left = `${Math.max(GAP, left)}px`;
  card.style.top = `${Math.max(GAP, top)}px`;
  card.style.maxHeight = room < height ? `${room}px` : "";
  card.classList.toggle("scrolls", room < height);
}

/** A card that may have to scroll touches its token, so that the pointer can cross to it. */
function findPlace(token, view, width, height) {
  const [first, last] = [GAP, innerHeight - GAP];
  const left = Math.min(token.left, inspected.parentElement.getBoundingClientRect().right - width);
  if (token.bottom + GAP + height <= last) return { left, top: token.bottom + GAP };
  if (token.top - GAP - height >= first) return { left, top: token.top - GAP - height };

  // One that scrolls takes the pointer, so it keeps off the buttons if that leaves it enough room.
  const isWhole = height <= last - first;
  const [from, to] = isWhole || view.height < 2 * MIN_HEIGHT ? [first, last] : [view.top, view.bottom];
  const beside = [token.left - width, token.right].find((x) => x >= GAP && x + width + GAP <= innerWidth);
  if (beside || isWhole) return { left: beside ?? left, top: Math.max(from, Math.min(token.top, to - height)), room: to - from };
  const [above, below] = [token.top - from, to - token.bottom];
  return below > above ? { left, top: token.bottom, room: below } : { left, top: Math.max(from, token.top - height), room: above };
}

function table(token, maxAlternatives) {
  const isChosen = (other) => other.logprob === token.logprob && areSame(other.bytes, token.bytes);
  const scores = token.alternatives.slice(0, maxAlternatives);
  if (!scores.some(isChosen)) scores.push(token);
  const rows = scores.map((score) => {
    const bar = element("div", "bar");
    bar.style.width = `${100 * Math.exp(score.logprob)}%`;
    const cells = [element("th", "", label(score.bytes)), element("td", "", bar), element("td", "", percent(score.logprob))];
    return element("tr", isChosen(score) ? "chosen" : "", ...cells);
  });
  const caption = element("caption", "", `id ${token.id} · logprob ${exactly(token.logprob)}`);
  return element("table", "", caption, element("tbody", "", ...rows));
}

/** A token's text with nothing in it invisible, or its bytes if they are not whole characters. */
function label(bytes) {
  try {
    const text = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(bytes);
    return text.replace(/[\p{C}\p{Z}]/gu, (sign) => SIGNS[sign] ?? `\\u{${sign.codePointAt(0).toString(16)}}`);
  } catch {
    return Array.from(bytes, (byte) => `\\x${byte.toString(16).padStart(2, "0")}`).join("");
  }
}
