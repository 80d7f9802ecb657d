// The card with a token's alternatives, and the ways to reach it: pointer, touch and keys.

import { areSame } from "./alignment.js";
import { byId, element } from "./dom.js";
import { exactly, percent } from "./probability.js";

const GAP = 8; // pixels between the card and its token, or the window's edge
const MAX_SHARED_ROWS = 2; // alternatives for each token of a split character, so that four fit a phone
const SIGNS = { " ": "·", "\n": "↵", "\t": "⇥" };

const card = byId("inspector");
let inspected = null;

/** For each span of an answer, the tokens that spell it. */
export const tokensOf = new WeakMap();

export function watchTokens(scroller) {
  const spanOf = (target) => (tokensOf.has(target) ? target : null);
  const inspectFocused = () => inspect(spanOf(document.activeElement));
  scroller.addEventListener("pointerover", ({ target }) => (spanOf(target) ? inspect(target) : inspectFocused()));
  scroller.addEventListener("pointerleave", inspectFocused);
  scroller.addEventListener("focusin", inspectFocused); // a tap gives the focus too
  scroller.addEventListener("focusout", () => inspect(null));
  scroller.addEventListener("keydown", (event) => spanOf(event.target) && moveFocus(event));
  scroller.addEventListener("scroll", position);
  addEventListener("resize", position);
  addEventListener("keydown", ({ key }) => key === "Escape" && inspect(null));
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

function inspect(span) {
  inspected?.removeAttribute("aria-describedby");
  inspected = span;
  card.hidden = !span;
  if (!span) return;
  span.setAttribute("aria-describedby", card.id);
  const tokens = tokensOf.get(span);
  const isSplit = tokens.length > 1;
  card.replaceChildren(...tokens.map((token) => table(token, isSplit ? MAX_SHARED_ROWS : Infinity)));
  if (isSplit) card.prepend(element("p", "note", `${tokens.length} tokens make this character.`));
  position();
}

function position() {
  if (!inspected) return;
  const lines = inspected.getClientRects();
  if (lines.length === 0) return inspect(null);
  const token = lines[lines.length - 1];
  const { offsetWidth: width, offsetHeight: height } = card;
  const { right } = inspected.parentElement.getBoundingClientRect();
  const fitsBelow = token.bottom + height + 2 * GAP <= innerHeight;
  card.style.top = `${Math.max(GAP, fitsBelow ? token.bottom + GAP : token.top - GAP - height)}px`;
  card.style.left = `${Math.max(GAP, Math.min(token.left, right - width))}px`;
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
