// Chat or Completion. Each has its own answers, draft, error and running request.

import { Answer } from "./answer.js";
import { byId } from "./dom.js";
import { contentOf } from "./images.js";
import { keep, kept } from "./kept.js";
import { explain } from "./refusals.js";
import { fitRequest } from "./server.js";
import { systemMessages, useSeed } from "./settings.js";

export class Mode {
  error = "";
  images = []; // of the next message
  place = Infinity; // how far it was scrolled when it was last shown
  #answers = [];
  #draft;
  #running = null; // its AbortController
  #onChange;

  constructor(name, onChange) {
    this.name = name;
    this.isChat = name === "chat";
    this.#draft = kept(`draft.${name}`) ?? "";
    this.#onChange = onChange;
  }

  get isRunning() {
    return this.#running !== null;
  }

  get draft() {
    return this.#draft;
  }

  set draft(text) {
    this.#draft = text;
    keep(`draft.${this.name}`, text);
  }

  send() {
    const [text, images, earlier] = [this.draft, this.images, this.#answers];
    const question = { role: "user", content: contentOf(images, text) };
    const input = this.isChat
      ? { messages: [...systemMessages(), ...earlier.flatMap((turn) => turn.messages), question] }
      : { prompt: text };
    this.#run(input, async (signal) => {
      if (!text && !images.length) throw new Error(this.isChat ? "Write a message first." : "Write the start of a text first.");
      const answer = new Answer(input, { onRepeat: (...how) => this.#runAgain(...how), onSeed: useSeed });
      byId(this.name).append(answer.element);
      if (this.isChat) [this.draft, this.images] = ["", []];
      byId("progress").textContent = "Answering.";
      try {
        const fitted = await fitRequest(input, signal);
        if (fitted) await answer.run(fitted, signal);
      } finally {
        byId("progress").textContent = answer.text.content;
        if (answer.tokens.length > 0) {
          earlier.push(answer);
        } else if (answer.element.isConnected) {
          answer.element.remove();
          if (this.isChat) this.draft = [text, this.draft].filter(Boolean).join("\n");
          this.images = [...images, ...this.images];
        }
      }
    });
  }

  stop() {
    this.#running?.abort();
  }

  clear() {
    this.stop();
    [this.#answers, this.images] = [[], []];
    byId(this.name).replaceChildren();
    this.error = "";
    this.#onChange();
  }

  report(error, input) {
    if (error.status === 401) byId("unlock").showModal();
    this.error = explain(error, input);
    this.#onChange();
  }

  #runAgain(answer, isInBatch) {
    this.#run(answer.request, (signal) => answer.runAgain(isInBatch, signal));
  }

  /** Runs `work` with the signal of the Stop button, unless something runs already. */
  async #run(input, work) {
    if (this.isRunning) return;
    const { signal } = (this.#running = new AbortController());
    this.error = "";
    const done = work(signal).catch((error) => signal.aborted || this.report(error, input));
    this.#onChange();
    await done;
    this.#running = null;
    this.#onChange();
  }
}
