// How a probability is shown: as one of five shades, and as a figure.

import { element } from "./dom.js";

const FLOORS = [90, 60, 30, 10, 0]; // of each shade, in percent

export function shadeOf(logprob) {
  return `shade-${FLOORS.findIndex((floor) => 100 * Math.exp(logprob) >= floor)}`;
}

export function legend() {
  return FLOORS.map((floor, shade) => {
    const range = floor === 0 ? `< ${FLOORS[shade - 1]}%` : `≥ ${floor}%`;
    return element("li", `shade-${shade}`, range);
  });
}

/** Nine digits tell any two fp32 values apart. */
export const exactly = (logprob) => (Object.is(logprob, -0) ? "-0" : String(Number(logprob.toPrecision(9))));

export function percent(logprob) {
  const value = 100 * Math.exp(logprob);
  return value < 0.01 ? "< 0.01%" : `${value.toFixed(value < 1 ? 2 : 1)}%`;
}
