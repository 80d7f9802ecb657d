// The panel of settings. An empty field is left out of the request, so the server's default holds.

import { byId } from "./dom.js";

const form = byId("settings");
const toggle = byId("show-settings"); // on a narrow screen

function show(isShown) {
  toggle.ariaExpanded = String(isShown);
  form.classList.toggle("shown", isShown);
}

toggle.onclick = () => show(toggle.ariaExpanded !== "true");

/** Gives null, and points at the field, if one is not valid. The server checks the ranges. */
export function readSettings() {
  if (!form.checkValidity()) {
    show(true);
    form.reportValidity();
    return null;
  }
  const fields = [...new FormData(form)].filter(([, value]) => value !== "");
  const seed = byId("seed").value.trim();
  return {
    ...Object.fromEntries(fields.map(([name, value]) => [name, Number(value)])),
    seed: seed ? BigInt(seed) : undefined,
    numAlternatives: Number(byId("alternatives").value),
  };
}

export function systemMessages() {
  const content = byId("system").value;
  return content.trim() ? [{ role: "system", content }] : [];
}

export function useSeed(seed) {
  show(true);
  byId("seed").value = seed;
  byId("seed").focus();
}
