"""Offers the engine's sampler as stand-alone functions, for torch tensors and NumPy arrays.

Logits have shape (vocab,) and are never changed in place. A function that draws takes an optional
`seed`. Without one it asks torch's global generator for it, so `torch.manual_seed` is obeyed.
"""

import inspect
import math
import secrets
import sys
from dataclasses import replace
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from lockstep import _native
from lockstep.api.params import MAX_BIAS, MAX_SEED, MAX_TEMPERATURE
from lockstep.backends.cpu.sampler import native_options
from lockstep.base.checks import Checker
from lockstep.base.errors import RequestError
from lockstep.engine.request import Sampling

__all__ = [
    "apply_freq_penalty",
    "apply_sampling_methods",
    "apply_temperature",
    "greedy_search",
    "sample_basic",
    "sample_tokens",
    "sample_top_k",
    "sample_top_p",
]

Array = TypeVar("Array")  # a torch tensor or a NumPy array

_check = Checker(RequestError)
_ISA = _native.available_isas()[-1]


def greedy_search(logits: Array) -> int:
    """Returns the id of the largest logit, or the lowest such id in a tie."""
    return _pick((), logits, Sampling(temperature=0))


def sample_basic(logits: Array, *, seed: int | None = None) -> int:
    """Draws one token from the softmax."""
    return apply_sampling_methods((), logits, seed=seed)


def sample_top_k(logits: Array, top_k: int, *, seed: int | None = None) -> int:
    """Draws one token among exactly the `top_k` largest logits, or all if there are fewer."""
    return apply_sampling_methods((), logits, top_k=_check.integer("top_k", top_k, 1), seed=seed)


def sample_top_p(
    logits: Array, top_p: float, min_tokens_to_keep: int = 1, *, seed: int | None = None
) -> int:
    """Draws one token among the fewest best ones whose mass is greater than `top_p`."""
    sampling = _sampling(min_tokens_to_keep=min_tokens_to_keep, seed=seed)
    return _pick((), logits, replace(sampling, top_p=_check.number("top_p", top_p, 0, 1)))


def apply_temperature(logits: Array, temperature: float) -> Array:
    """Returns the logits divided by a temperature above 0."""
    divisor = _check.number("temperature", temperature, 0, math.inf, above_low=True)
    _floats(logits)  # checks the shape
    values: Any = logits if _is_tensor(logits) else np.asarray(logits)
    return cast(Array, values / divisor)


def apply_freq_penalty(input_ids: Any, logits: Array, freq_penalty: float) -> Array:
    """Returns the logits less `freq_penalty` for each time that a token is in `input_ids`."""
    row = _floats(logits)
    options = native_options(_sampling(temperature=0, freq_penalty=freq_penalty))
    _native.Sampler(_ISA, len(row)).adjust(row, _ids(input_ids, len(row)), options)
    return cast(Array, _like(logits, row))


def apply_sampling_methods(
    input_ids: Any,
    logits: Array,
    temperature: float = 1.0,
    freq_penalty: float = 0.0,
    top_k: int = 0,
    top_p: float = 0.0,
    *,
    min_tokens_to_keep: int = 1,
    seed: int | None = None,
) -> int:
    """Picks a token after the penalty, the temperature, top-k and top-p, in that order.

    A temperature of 0 is greedy, and 0 turns top-k or top-p off. The noise depends on the seed and
    on `input_ids`, so one seed serves a whole answer.
    """
    sampling = _sampling(temperature, freq_penalty, top_k, top_p, min_tokens_to_keep, seed)
    return _pick(input_ids, logits, sampling)


def sample_tokens(
    model: Any, tokenizer: Any, initial_text: str, max_tokens_generated: int = 30, **kwargs: Any
) -> str:
    """Returns the prompt and a torch causal model's continuation, with any end-of-text token.

    `model(ids)` gives logits of shape (1, length, vocab), or an object with `.logits`. Its KV cache
    is used if it takes `cache` or `past_key_values`. `kwargs` go to `apply_sampling_methods`.
    """
    from lockstep.integrations.torch_model import TorchModel

    for name in kwargs:
        _check.choice("a keyword", name, inspect.signature(_sampling).parameters)
    sampling = _sampling(**kwargs)
    max_tokens = _check.integer("max_tokens_generated", max_tokens_generated, 0)
    subject = TorchModel(model, tokenizer)
    prompt = subject.encode(_check.text("initial_text", initial_text), max_tokens)
    ids = prompt.copy()
    with subject.inference():
        for _ in range(max_tokens):
            ids.append(_pick(ids, subject.next_logits(ids), sampling))
            if ids[-1] in subject.eos_ids:
                break
    return initial_text + subject.text_after(prompt, ids)


def _sampling(
    temperature: float = 1.0,
    freq_penalty: float = 0.0,
    top_k: int = 0,
    top_p: float = 0.0,
    min_tokens_to_keep: int = 1,
    seed: int | None = None,
) -> Sampling:
    temperature = _check.number("temperature", temperature, 0, MAX_TEMPERATURE)
    if seed is None:
        seed = _draw_seed() if temperature > 0 else 0
    return Sampling(
        temperature=temperature,
        frequency_penalty=_check.number("freq_penalty", freq_penalty, -MAX_BIAS, MAX_BIAS),
        top_k=_check.integer("top_k", top_k, 0),
        top_p=_check.number("top_p", top_p, 0, 1) or 1.0,
        top_p_exceeds=True,
        top_p_min_tokens=_check.integer("min_tokens_to_keep", min_tokens_to_keep, 1),
        seed=_check.integer("seed", seed, 0, MAX_SEED),
    )


def _draw_seed() -> int:
    torch = sys.modules.get("torch")
    if torch is None:  # then no one has seeded it
        return secrets.randbits(63)
    return int(torch.randint(2**63 - 1, (), device="cpu"))


def _pick(input_ids: object, logits: object, sampling: Sampling) -> int:
    row = _floats(logits)
    if not -math.inf < row.max() < math.inf:
        raise RequestError("logits must hold a finite value, and no NaN or +inf")
    sampler = _native.Sampler(_ISA, len(row))
    return sampler.pick(row, _ids(input_ids, len(row)), native_options(sampling))


def _is_tensor(values: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(values, torch.Tensor)


def _floats(logits: Any) -> NDArray[np.float32]:
    """Returns a copy of the logits as one row of fp32."""
    values = np.asarray(logits.detach().cpu().float() if _is_tensor(logits) else logits)
    if values.ndim != 1 or values.size == 0 or values.dtype.kind not in "fiu":
        raise RequestError(
            f"logits must be numbers of shape (vocab,), not {values.dtype} of shape {values.shape}"
        )
    return values.astype(np.float32)


def _ids(input_ids: Any, vocab_size: int) -> NDArray[np.int32]:
    ids = np.asarray(input_ids.cpu() if _is_tensor(input_ids) else input_ids)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise RequestError(
            f"input_ids must be integers of shape (length,), not {ids.dtype} of shape {ids.shape}"
        )
    for extreme in (ids.min(), ids.max()) if ids.size else ():
        _check.integer("an id in input_ids", int(extreme), 0, vocab_size - 1)
    return ids.astype(np.int32)


def _like(original: Any, row: NDArray[np.float32]) -> Any:
    """Returns the row as the original's kind of array, and in its dtype if that is a float."""
    if _is_tensor(original):
        dtype = original.dtype if original.is_floating_point() else None
        return sys.modules["torch"].from_numpy(row).to(original.device, dtype)
    dtype = np.asarray(original).dtype
    return row.astype(dtype) if dtype.kind == "f" else row
