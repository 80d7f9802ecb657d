// The model and the limits. The server may be restarted at any time, so each request asks for them anew.

import { countTokens, describeServer } from "./api.js";
import { byId } from "./dom.js";
import { NO_TEMPLATE, tooLong } from "./refusals.js";
import { readSettings, useRanges } from "./settings.js";

const BATCH_SIZE = 8;

export async function connect(signal) {
  const server = await describeServer(signal);
  document.title = `${server.name} · Lockstep`;
  byId("model").textContent = server.name;
  byId("fingerprint").textContent = server.fingerprint;
  byId("no-template").hidden = server.canChat;
  byId("attach").hidden = !server.takesImages;
  useRanges(server.ranges);

  const batchSize = Math.min(BATCH_SIZE, server.maxChoices);
  for (const button of [byId("answer").content.querySelector(".in-batch"), ...document.querySelectorAll(".in-batch")]) {
    button.textContent = `Run in a batch of ${batchSize}`;
    button.hidden = batchSize === 1;
  }
  return { ...server, batchSize };
}

/** Gives `{request, room}` for `{messages}` or `{prompt}`, or null if a setting is wrong. */
export async function fitRequest(input, signal) {
  const server = await connect(signal);
  if (input.messages && !server.canChat) throw new Error(NO_TEMPLATE);
  const settings = readSettings();
  if (!settings) return null;

  const count = await countTokens(input, signal).catch((error) => {
    // The form is right, so this can only be a text that is too long even to count.
    throw error.code === "validation" ? new Error(tooLong(input)) : error;
  });
  if (count > server.maxPromptTokens) {
    throw new Error(tooLong(input, `: it has ${count} tokens, and the limit is ${server.maxPromptTokens}`));
  }
  const room = server.context - count;
  const affordable = Math.floor(server.maxAlternativesInAll / settings.alternatives);
  // Always given, since the server's own default for a completion is 16.
  const maxTokens = Math.min(settings.max_tokens ?? Infinity, room, affordable);
  return { request: { ...settings, ...input, max_tokens: maxTokens }, room };
}
