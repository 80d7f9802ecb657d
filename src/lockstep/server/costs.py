"""The bytes that the parts of a request take in CPython, rounded up."""

from collections.abc import Iterable

from lockstep.api.answers import Part
from lockstep.engine.request import Request
from lockstep.loading.model import Model

TOKEN_ID = 48  # in a list and in one copy of that list
CHOICE = 4096  # its request, its reader and their records
LISTED_ID = 200  # of logit_bias or stop_token_ids, in each choice
# A generated token takes TOKEN bytes with its logprob, SENT_TOKEN with only its id and text,
# and PIECE more while it is a streamed piece of its own.
TOKEN, SENT_TOKEN, PIECE = 200, 100, 550
ALTERNATIVE = 130
# A logprob or an alternative, as the Python objects that its JSON is made from.
DESCRIBED = 500

_TOKENISING = 320  # for each byte of text; 100 for prose, and this for a run of digits
_PACKED_SCORE = 16
_SCORE_JSON, _ALTERNATIVE_JSON = 70, 32
# Most answers end long before their limit, so memory is reserved for only this many tokens.
_EXPECTED_TOKENS = 64


def of_strings(data: bytes | bytearray) -> int:
    """Returns the size of the strings in JSON. One wide character widens its whole string."""
    return len(data) if data.isascii() and b"\\u" not in data else 4 * len(data)


def of_parsing(data: bytes | bytearray) -> int:
    num_commas = data.count(b",")
    num_numbers = max(0, min(num_commas, len(data) - 2 * num_commas))  # 0 to 9 are shared objects
    num_quotes, num_others = data.count(b'"'), sum(map(data.count, b"[{:"))
    return of_strings(data) + 16 * num_commas + 32 * (num_numbers + num_quotes) + 100 * num_others


def of_tokenising(text: str) -> int:
    return _TOKENISING * (len(text) if text.isascii() else len(text.encode(errors="replace")))


def of_prompt(request: Request) -> int:
    """Returns the size of a prompt's scores, and of its copy in the engine."""
    count = request.num_prompt_alternatives
    return len(request.prompt) * (8 if count is None else 8 + _PACKED_SCORE * (1 + count))


def of_vector(model: Model) -> int:
    """Returns the size of a text's request, and of the copies of its vector."""
    return CHOICE + 16 * (model.embedder.size if model.embedder else 0)


def of_token(request: Request) -> int:
    return TOKEN + ALTERNATIVE * request.sampling.num_alternatives


def of_answer(request: Request, *, is_streamed: bool) -> int:
    """Returns the memory to reserve for an answer before it runs."""
    sampling, num_tokens = request.sampling, min(request.max_tokens, _EXPECTED_TOKENS)
    if is_streamed:
        return num_tokens * (of_token(request) + PIECE)
    num_certain = sampling.min_tokens if sampling.stop_token_ids else request.max_tokens
    width = request.beams.width if request.beams else 1
    each = of_token(request) + _ALTERNATIVE_JSON * sampling.num_alternatives
    size = width * max(num_tokens, num_certain) * each
    if (count := request.num_prompt_alternatives) is not None:
        size += len(request.prompt) * (_SCORE_JSON + _ALTERNATIVE_JSON * count)
    return size


def of_describing(parts: Iterable[Part]) -> int:
    """Returns the memory for writing logprobs: that of the largest part, as they go in turn."""
    return DESCRIBED * max(
        len(part.tokens) * (1 + part.request.sampling.num_alternatives)
        + len(part.prompt_scores) * (1 + (part.request.num_prompt_alternatives or 0))
        for part in parts
    )
