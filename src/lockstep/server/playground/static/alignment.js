// Finds the tokens behind an answer's text.
//
// The server's text is what the page shows. Its tokens spell more than that (markers, and the headers of
// reasoning), some of them hold only part of a character, and text may come later than its token.

export class Alignment {
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #unfinished = []; // the tokens with a byte in the character that is being decoded
  #spelt = ""; // by the tokens, after the last text that was placed
  #sources = []; // for each code unit of that, its tokens
  #lastKind = null;

  add(token) {
    for (const byte of token.bytes) {
      if (this.#unfinished.at(-1) !== token) this.#unfinished.push(token);
      this.#spell(this.#decoder.decode(Uint8Array.of(byte), { stream: true }));
    }
  }

  /** An answer that ends inside a character ends with U+FFFD. */
  finish() {
    this.#spell(this.#decoder.decode());
  }

  /** Cuts the next text of a kind into `{text, tokens}`. Text that no token spells has no tokens. */
  place(kind, text) {
    const goesOn = kind === this.#lastKind && this.#spelt.startsWith(text);
    const start = goesOn ? 0 : this.#spelt.lastIndexOf(text); // or else it follows a header
    if (start < 0) {
      const [first] = text; // such as the line break that the server puts between two messages
      const rest = text.slice(first.length);
      return [{ text: first, tokens: [] }, ...(rest ? this.place(kind, rest) : [])];
    }
    this.#lastKind = kind;

    const sources = this.#sources.splice(0, start + text.length).slice(start);
    this.#spelt = this.#spelt.slice(start + text.length);
    const pieces = [];
    sources.forEach((tokens, index) => {
      if (index > 0 && areSame(tokens, sources[index - 1])) pieces.at(-1).text += text[index];
      else pieces.push({ text: text[index], tokens });
    });
    return pieces;
  }

  #spell(text) {
    if (!text) return;
    this.#spelt += text;
    this.#sources.push(...Array(text.length).fill(this.#unfinished));
    this.#unfinished = [];
  }
}

export const areSame = (a, b) => a.length === b.length && a.every((item, index) => item === b[index]);
