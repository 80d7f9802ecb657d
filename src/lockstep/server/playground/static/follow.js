// Keeps the end of the answers in view, unless the reader has scrolled away from it.

import { byId } from "./dom.js";

const NEAR = 40; // pixels from the end within which the view follows

const scroller = byId("scroller");
let lastEnd = 0; // before the latest change of size

const end = () => scroller.scrollHeight - scroller.clientHeight;

/** Where the reader is. Infinity is the end, wherever that goes. */
export const place = () => (Math.min(lastEnd, end()) - scroller.scrollTop < NEAR ? Infinity : scroller.scrollTop);

export function goTo(top) {
  lastEnd = end();
  scroller.scrollTop = Math.min(top, lastEnd);
}

// The end moves when an answer grows, and also when a draft, an error or the settings take room.
const observer = new ResizeObserver(() => {
  if (place() === Infinity) goTo(Infinity);
  else lastEnd = end();
});
for (const box of [scroller, ...scroller.querySelectorAll(".transcript")]) observer.observe(box);
