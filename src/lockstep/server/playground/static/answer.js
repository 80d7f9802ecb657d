// One request and its answer on the page: tokens as they come, their speed, and the verdict of a repeat.

import { Alignment, areSame } from "./alignment.js";
import { generate } from "./api.js";
import { byId, counted, element } from "./dom.js";
import { shown } from "./images.js";
import { tokensOf } from "./inspector.js";
import { shadeOf } from "./probability.js";
import { repeat } from "./repeat.js";

export class Answer {
  element = byId("answer").content.firstElementChild.cloneNode(true);
  tokens = [];
  text = { reasoning: "", content: "" };
  request;
  seed;
  date; // if the chat template printed it
  fingerprint;
  finishReason; // missing if it was stopped, or failed

  #alignment = new Alignment();
  #boxes = { reasoning: this.#part(".reasoning .tokens"), content: this.#part(".content") };
  #sentAt;
  #firstStep;

  constructor({ messages, prompt }, { onRepeat, onSeed }) {
    if (messages) {
      this.#part(".question").append(...shown(messages.at(-1).content));
    } else {
      this.#part(".question").remove();
      this.#boxes.content.append(element("span", "prompt", prompt));
    }
    this.#part(".seed button").onclick = () => onSeed(this.seed);
    this.#part(".alone").onclick = () => onRepeat(this, false);
    this.#part(".in-batch").onclick = () => onRepeat(this, true);
  }

  /** What the next turn's request says of this one. */
  get messages() {
    const { content, reasoning } = this.text;
    return [this.request.messages.at(-1), { role: "assistant", content, reasoning_content: reasoning || undefined }];
  }

  /** `room` is the number of tokens that the context has left for the answer. */
  async run({ request, room }, signal) {
    this.request = request;
    this.#sentAt = performance.now();
    try {
      for await (const step of generate(this.request, signal)) this.#add(step);
    } finally {
      const unfinished = signal.aborted ? "stopped" : "failed";
      const length = this.tokens.length < room ? "cut at the limit" : "cut: the context is full";
      this.#part(".ending").textContent = { stop: "", length }[this.finishReason] ?? unfinished;
      this.#part(".repeat").hidden = false;
      this.element.ariaBusy = "false";
    }
  }

  async runAgain(isInBatch, signal) {
    const verdict = this.#part(".verdict");
    const say = (state, ...words) => {
      verdict.className = `verdict ${state}`;
      verdict.ariaBusy = String(state === "pending"); // a screen reader waits for the result
      verdict.replaceChildren(...words);
    };
    const showProgress = (count) => say("pending", `${count} of ${this.tokens.length} the same…`);
    this.#part(".parted")?.classList.remove("parted");
    showProgress(0);
    try {
      const { isSame, reason, token } = await repeat(this, isInBatch, signal, showProgress);
      say(isSame ? "same" : "different", element("strong", "", isSame ? "Same bits" : "Different"), " ", reason);
      const spans = [...this.element.querySelectorAll(".token")];
      spans.find((span) => tokensOf.get(span).includes(token))?.classList.add("parted");
    } catch (error) {
      say("");
      throw error;
    }
  }

  #add(step) {
    ({ seed: this.seed, fingerprint: this.fingerprint, finishReason: this.finishReason } = step);
    this.date ??= step.date;
    this.tokens.push(...step.tokens);
    for (const token of step.tokens) this.#alignment.add(token);
    if (step.finishReason) this.#alignment.finish();
    for (const kind of ["reasoning", "content"]) {
      if (!step[kind]) continue;
      this.text[kind] += step[kind];
      for (const piece of this.#alignment.place(kind, step[kind])) write(this.#boxes[kind], piece);
    }
    // The token that ends an answer has no text, but it has a probability and rivals.
    if (step.finishReason === "stop") write(this.#boxes.content, { text: "", tokens: this.tokens.slice(-1) });
    this.#part(".reasoning").hidden = !this.text.reasoning;
    this.#showFacts();
  }

  #showFacts() {
    const [now, count] = [performance.now(), this.tokens.length];
    if (!this.#firstStep) {
      this.#firstStep = { at: now, count };
      this.#showFact(".latency", `${Math.round(now - this.#sentAt)} ms`, "to first token");
      this.#part(".seed button").textContent = this.seed;
      this.#part(".seed").hidden = false;
    } else if (now > this.#firstStep.at) {
      const speed = (1000 * (count - this.#firstStep.count)) / (now - this.#firstStep.at);
      this.#showFact(".speed", speed.toFixed(speed < 100 ? 1 : 0), "tokens/s");
    }
    this.#showFact(".count", ...counted(count, "token").split(" "));
  }

  #showFact(selector, figure, unit) {
    this.#part(selector).replaceChildren(element("b", "", figure), ` ${unit}`);
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }
}

function write(box, { text, tokens }) {
  if (tokens.length === 0) return box.append(text);
  const last = box.lastChild;
  if (areSame(tokensOf.get(last) ?? [], tokens)) return last.append(text); // the rest was held back

  const logprob = tokens.reduce((sum, token) => sum + token.logprob, 0);
  const span = element("span", `token ${shadeOf(logprob)}`, text);
  span.classList.toggle("end", text === "");
  span.classList.toggle("break", /^[\r\n]+$/.test(text));
  span.tabIndex = box.querySelector(".token") ? -1 : 0;
  tokensOf.set(span, tokens);
  box.append(span);
}
