"""Compares a logged answer with the model's own, field by field."""

import re

from lockstep.server.wire import encode
from lockstep.tools.audit.findings import Difference

# Fields that depend on the clock, chance, the cache or the server's settings, without indices.
_UNCHECKED = {
    "id",
    "model",
    "created",
    "usage.prompt_tokens_details.cached_tokens",
    "created_at",
    "completed_at",
    "store",
    "previous_response_id",  # a recording has the earlier items in its place
    "output.id",
    "usage.input_tokens_details.cached_tokens",
}
_INDEX = re.compile(r"\[\d+\]")


def first_difference(logged: object, actual: object, path: str = "") -> Difference | None:
    """Returns the first field that differs. A null equals a missing field, as clients mix them."""
    # Python takes 1 for true, and JSON does not. This spares the walk over every logprob.
    if logged == actual and encode(logged) == encode(actual):
        return None
    children: list[tuple[object, object, str]]
    if isinstance(logged, dict) and isinstance(actual, dict):
        prefix = f"{path}." if path else ""
        children = [(logged.get(key), actual.get(key), prefix + key) for key in actual | logged]
    elif isinstance(logged, list) and isinstance(actual, list):
        pairs = zip(logged, actual, strict=False)
        children = [(one, other, f"{path}[{index}]") for index, (one, other) in enumerate(pairs)]
        children.append((len(logged), len(actual), f"{path}.length"))
    elif logged == actual and isinstance(logged, bool) == isinstance(actual, bool):
        return None
    else:
        is_unchecked = _INDEX.sub("", path) in _UNCHECKED
        return None if is_unchecked else Difference(path, logged, actual)
    return next(filter(None, (first_difference(*child) for child in children)), None)
