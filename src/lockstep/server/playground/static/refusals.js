// Puts the server's refusals into the page's words, each with a way out.

import { ServerError } from "./api.js";

export const NO_TEMPLATE = "This model has no chat template. Use Completion, or start the server with --chat-template.";

export function tooLong({ messages }, figures = "") {
  if (!messages) return `The text is too long for this server${figures}. Shorten it.`;
  const hasTurns = messages.some(({ role }) => role === "assistant");
  const hasSystem = messages[0].role === "system";
  const hasImages = Array.isArray(messages.at(-1).content);
  const ways = `${hasImages ? "Send smaller images, or shorten" : "Shorten"} the message${hasSystem ? " or the system prompt" : ""}${hasTurns ? ", or press Clear to start anew" : ""}`;
  return `The conversation is too long for this server${figures}. ${ways}.`;
}

/** `input` has the `messages` or the `prompt` that were sent, if any were. */
export function explain(error, input = {}) {
  if (!(error instanceof ServerError)) return error.message;
  const { status, code, param, message } = error;
  if (status === 401) return "This server needs its API key. Try again to enter it.";
  if (status === 413 || code === "context_length_exceeded") return tooLong(input);
  if (status === 429) return "The server is busy. Try again in a moment.";
  if (code === "origin") {
    return `The server takes no requests from this address. Start it with --cors-allow-origin ${location.origin}, or with --api-key.`;
  }
  if (code === "template_error") {
    const cause = message.replace(/^Template error: (the chat template refused the messages: )?/, "");
    return `The model does not take this conversation (${cause}). Change it, or use Completion.`;
  }
  // Only a repeat can meet this, since a new request's settings are checked first.
  if (param?.endsWith("logprobs")) return "The server now gives fewer alternatives than this answer has. Send the text again.";
  if (status < 500) return `The server refused the request (${message}).`;
  return `The server could not answer (${message}). Try again in a moment.`;
}
