// Asks for an answer a second time, and compares the two bit for bit.

import { areSame } from "./alignment.js";
import { generate } from "./api.js";
import { counted } from "./dom.js";
import { exactly } from "./probability.js";
import { connect } from "./server.js";

/**
 * Gives `{isSame, reason, token}`, where `token` is the answer's first that did not come again.
 * The other choices of a request share its steps, and its first choice must not depend on them.
 */
export async function repeat(answer, isInBatch, signal, onProgress) {
  const server = await connect(signal);
  const batchSize = isInBatch ? server.batchSize : 1;
  const { request, seed, date, tokens, fingerprint } = answer;
  const again = { ...request, seed, date, n: batchSize, max_tokens: tokens.length }; // as far as it got
  let count = 0;
  let otherFingerprint = "";
  const parted = (reason) => ({ isSame: false, reason: reason + otherFingerprint, token: tokens[count] });

  for await (const step of generate(again, signal)) {
    if (step.fingerprint !== fingerprint) {
      otherFingerprint = ` The fingerprint was ${fingerprint}, and is now ${step.fingerprint}.`;
    }
    for (const token of step.tokens) {
      const reason = difference(tokens[count], token);
      if (reason) return parted(`Token ${count + 1} ${reason}.`);
      count += 1;
    }
    onProgress(count);
  }
  if (count < tokens.length) return parted(`It ended after ${counted(count, "token")}.`);
  const where = batchSize > 1 ? `, in a batch of ${batchSize}` : "";
  return { isSame: true, reason: `${counted(count, "token")} and every logprob${where}.${otherFingerprint}` };
}

// A logprob travels with all its digits. Unlike ===, Object.is tells 0 from -0.
const isSameScore = (a, b) => Object.is(a.logprob, b.logprob) && areSame(a.bytes, b.bytes);

function difference(first, second) {
  if (!first) return "was not there before";
  if (first.id !== second.id) return `had the id ${first.id}, and now has ${second.id}`;
  if (!isSameScore(first, second)) {
    return `had the logprob ${exactly(first.logprob)}, and now has ${exactly(second.logprob)}`;
  }
  const [before, now] = [first.alternatives, second.alternatives];
  const isSame = before.length === now.length && before.every((score, index) => isSameScore(score, now[index]));
  return isSame ? null : "has other alternatives";
}
