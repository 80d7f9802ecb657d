// Reads a number as people type it. An input of type "number" drops what it does not know: 0,7 becomes 07.

const WHOLE = /^\+?\d+$/;
const DECIMAL = /^\+?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?$/i;
const AMBIGUOUS = /^\+?[1-9]\d{0,2},\d{3}$/; // 1,000 is one to some, and a thousand to others
const FULL_WIDTH = /[\uff01-\uff5e]/g; // as East Asian keyboards type

/** Gives `{value}` or `{problem}`, and neither for an empty text. A whole number is a BigInt. */
export function readNumber(typed, isWhole, [low, high]) {
  const text = typed.trim().replace(FULL_WIDTH, (sign) => sign.normalize("NFKC"));
  if (text === "") return {};
  const wanted = `Enter a ${isWhole ? "whole " : ""}number from ${low} to ${high}`;
  if (!(isWhole ? WHOLE : DECIMAL).test(text)) return { problem: `${wanted}${isWhole ? ", in digits only" : ""}.` };
  if (AMBIGUOUS.test(text)) return { problem: `Write ${text.replace(",", ".")} or ${text.replace(",", "")}, whichever you mean.` };
  const value = isWhole ? BigInt(text) : Number(text.replace(",", "."));
  return low <= value && value <= high ? { value } : { problem: `${wanted}.` };
}
