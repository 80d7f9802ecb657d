"""Calls a user's `infer_next_token` in the way that its signature asks for."""

import inspect
import logging
from array import array
from collections.abc import Callable

from lockstep.base.checks import Checker
from lockstep.base.errors import GenerationError, OptionError, one_line
from lockstep.engine.request import Sampling

InferNextToken = Callable[..., int]

# Whether the temperature goes by place, and the arguments that go by name.
_WAYS = [
    (False, ("temperature", "new_request")),  # as gpt-oss's server calls it
    (True, ("new_request",)),
    (False, ("temperature",)),
    (True, ()),
]

_check = Checker(GenerationError)
_log = logging.getLogger("lockstep.server")


class NextTokenFunction:
    def __init__(self, function: InferNextToken, vocab_size: int) -> None:
        self._function = function
        self._vocab_size = vocab_size
        self._is_by_place, self._names = _way_to_call(function)

    def __call__(self, tokens: "array[int]", sampling: Sampling) -> int:
        values = {
            "temperature": sampling.temperature,
            "new_request": len(tokens) == sampling.num_prompt_tokens,
        }
        by_place = [sampling.temperature] * self._is_by_place
        by_name = {name: values[name] for name in self._names}
        try:
            token_id = self._function(tokens.tolist(), *by_place, **by_name)
        except BaseException as error:  # even SystemExit would only end the engine's thread
            _log.exception("infer_next_token failed")
            raise GenerationError(
                f"infer_next_token raised {type(error).__name__}: {one_line(error)}"
            ) from None
        return _check.integer("what infer_next_token returns", token_id, 0, self._vocab_size - 1)


def _way_to_call(function: InferNextToken) -> tuple[bool, tuple[str, ...]]:
    wanted = "a function of (tokens, temperature)"
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise Checker(OptionError).refuse("infer_next_token", f"{wanted}, and not async", function)
    try:
        signature = inspect.signature(function)
    except ValueError:  # some that are written in C have none
        return _WAYS[-1]
    for is_by_place, names in _WAYS:
        try:
            signature.bind([], *[None] * is_by_place, **dict.fromkeys(names))
        except TypeError:
            continue
        return is_by_place, names
    raise OptionError(f"infer_next_token must be {wanted}, not of {signature}")
