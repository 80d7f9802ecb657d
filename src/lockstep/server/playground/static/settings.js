// The panel of settings. An empty sampling field is left out of the request, so the model's default holds.

import { byId, element } from "./dom.js";
import { keep, kept } from "./kept.js";
import { readNumber } from "./numbers.js";

const DEFAULTS = { max_tokens: 256, alternatives: 5 }; // the page's own, where the server allows as much

const form = byId("settings");
const toggle = byId("show-settings"); // on a narrow screen
const numberFields = [...form.querySelectorAll("input")];
let ranges = null; // until the server has said

function show(isShown) {
  toggle.ariaExpanded = String(isShown);
  form.classList.toggle("shown", isShown);
}

export function useRanges(latest) {
  ranges = latest;
  // A field shows its default value only until someone edits it.
  for (const [name, value] of Object.entries(DEFAULTS)) form[name].defaultValue = Math.min(value, ranges[name][1]);
  numberFields.forEach(read);
}

/** Also says beside the field what is wrong with it. */
function read(field) {
  const { value, problem } = readNumber(field.value, field.inputMode === "numeric", ranges[field.name]);
  showProblem(field, problem);
  return value === undefined || field.name === "seed" ? value : Number(value);
}

function showProblem(field, problem = "") {
  field.ariaInvalid = String(problem !== "");
  byId(`${field.name}-problem`).textContent = problem;
}

/** Gives null, and points at the field, if one is wrong. */
export function readSettings() {
  const settings = Object.fromEntries(numberFields.map((field) => [field.name, read(field)]));
  const wrong = numberFields.find((field) => field.ariaInvalid === "true");
  if (!wrong) return { ...settings, alternatives: settings.alternatives ?? 0 };
  show(true);
  wrong.focus();
  byId(`${wrong.name}-problem`).scrollIntoView({ block: "nearest" });
  return null;
}

export function systemMessages() {
  const content = form.system.value;
  return content.trim() ? [{ role: "system", content }] : [];
}

export function useSeed(seed) {
  show(true);
  form.seed.value = seed;
  form.seed.dispatchEvent(new Event("input", { bubbles: true }));
  form.seed.focus();
}

for (const field of numberFields) {
  const problem = Object.assign(element("p"), { id: `${field.name}-problem`, role: "alert" });
  (field.closest("label") ?? field).after(problem);
  field.setAttribute("aria-describedby", problem.id);
  field.defaultValue = DEFAULTS[field.name] ?? "";
  field.onchange = () => ranges && read(field);
}
for (const field of form.elements) {
  const text = kept(field.name);
  if (text !== null) field.value = text;
}
form.oninput = ({ target }) => {
  keep(target.name, target.value);
  if (numberFields.includes(target)) showProblem(target);
};
toggle.onclick = () => show(toggle.ariaExpanded !== "true");
