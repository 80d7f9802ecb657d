// The server's routes. Both kinds of completion come out as one kind of step.

const ROOT = new URL("..", import.meta.url);

let authorization = {};

export function useKey(key) {
  authorization = { authorization: `Bearer ${key}` };
}

export class ServerError extends Error {
  constructor(message, { status, code, param } = {}) {
    super(message);
    Object.assign(this, { status, code, param });
  }
}

export async function describeServer(signal) {
  return (await call("ui/server", { signal })).json();
}

/** Of a request's `messages` or `prompt`, as the model will see them. */
export async function countTokens(input, signal) {
  const options = { method: "POST", body: JSON.stringify(input), signal };
  const counted = await (await call(input.messages ? "chat_tokenize" : "tokenize", options)).json();
  return counted.count ?? counted.tokenize_response.length;
}

/**
 * Yields the steps of the first choice: `{tokens, reasoning, content, finishReason, seed, date, fingerprint}`.
 * A request has the API's own fields, and `alternatives`. Its `seed` is a BigInt or missing.
 */
export async function* generate({ seed, alternatives, ...fields }, signal) {
  const isChat = "messages" in fields;
  const logprobs = isChat ? { logprobs: true, top_logprobs: alternatives } : { logprobs: alternatives };
  const json = JSON.stringify({ ...fields, ...logprobs, stream: true, return_token_ids: true });
  // A seed has 64 bits and a number here only 53, so it goes out as digits and comes back in a header.
  const body = `{"seed":${seed ?? null},${json.slice(1)}`;
  const response = await call(isChat ? "v1/chat/completions" : "v1/completions", { method: "POST", body, signal });
  const usedSeed = BigInt(response.headers.get("x-lockstep-seed"));

  for await (const chunk of events(response)) {
    if (chunk.error) throw new ServerError(chunk.error.message, chunk.error);
    const [choice] = chunk.choices;
    if (choice.index !== 0) continue;
    yield {
      ...(isChat ? chatStep(choice) : completionStep(choice)),
      finishReason: choice.finish_reason,
      seed: usedSeed,
      date: chunk.date,
      fingerprint: chunk.system_fingerprint,
    };
    if (choice.finish_reason) return;
  }
  throw new Error("The connection was lost before the answer ended.");
}

async function call(path, options = {}) {
  const headers = { ...authorization, "content-type": "application/json" };
  const response = await fetch(new URL(path, ROOT), { ...options, headers }).catch((error) => {
    throw options.signal?.aborted ? error : new Error("The server cannot be reached. Check that it runs, and try again.");
  });
  if (response.ok) return response;
  // OpenAI's shape, TGI's, or a proxy's own page.
  const { error, error_type: code } = await response.json().catch(() => ({}));
  const { status } = response;
  throw new ServerError(error?.message ?? error ?? `status ${status}`, { status, code: error?.code ?? code, param: error?.param });
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  try {
    for (let rest = ""; ; ) {
      const { value, done } = await reader.read().catch(() => ({ done: true }));
      if (done) return;
      const lines = (rest + value).split("\n");
      rest = lines.pop();
      for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice("data:".length));
    }
  } finally {
    reader.cancel().catch(() => {}); // which ends any other choices
  }
}

function chatStep({ delta, logprobs, token_ids: ids }) {
  const score = ({ bytes, logprob }) => ({ bytes: Uint8Array.from(bytes), logprob });
  const tokens = logprobs.content.map((entry, index) => ({
    id: ids[index],
    ...score(entry),
    alternatives: entry.top_logprobs.map(score),
  }));
  return { tokens, reasoning: delta.reasoning_content ?? "", content: delta.content ?? "" };
}

function completionStep({ text, logprobs, token_ids: ids }) {
  const score = (name, logprob) => ({ bytes: bytesOf(name), logprob });
  const tokens = logprobs.tokens.map((name, index) => ({
    id: ids[index],
    ...score(name, logprobs.token_logprobs[index]),
    alternatives: Object.entries(logprobs.top_logprobs[index])
      .map((entry) => score(...entry))
      .sort((a, b) => b.logprob - a.logprob), // an object lists keys such as "7" first
  }));
  return { tokens, reasoning: "", content: text };
}

/** A completion spells out a token that is part of a character: `bytes:\xf0\x9f`. */
function bytesOf(name) {
  if (!/^bytes:(\\x[0-9a-f]{2})+$/.test(name)) return new TextEncoder().encode(name);
  return Uint8Array.from(name.split("\\x").slice(1), (digits) => parseInt(digits, 16));
}
