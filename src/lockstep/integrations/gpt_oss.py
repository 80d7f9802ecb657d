"""Lockstep as a back end of gpt-oss's own server, which asks for one token at a time."""

import os
from collections.abc import Sequence
from typing import Protocol, Unpack

from lockstep.api.params import SamplingParams
from lockstep.api.stepping import Stepper
from lockstep.base.errors import OptionError
from lockstep.base.options import EngineArguments, EngineOptions
from lockstep.loading.model import load
from lockstep.loading.starting import make_engine

__all__ = ["setup_model"]


class _InferNextToken(Protocol):
    def __call__(
        self, tokens: Sequence[int], temperature: float = 0.0, new_request: bool = False
    ) -> int: ...


def setup_model(
    checkpoint: str | os.PathLike[str],
    *,
    seed: int | None = None,
    **options: Unpack[EngineArguments],
) -> _InferNextToken:
    """Loads a model as `LLM` does, and returns its `infer_next_token`.

    With a `seed`, sampled tokens are those that `LLM.generate` gives with it.
    """
    parsed = EngineOptions.parse(options)
    if parsed.asks_to_speculate:
        raise OptionError("infer_next_token gives one token at a time, so leave out speculate")
    seed = SamplingParams(seed=seed).seed
    lora = parsed.sole_lora
    model, backend = load(checkpoint, parsed)
    if lora is not None:
        model = model.adapted(model.adapters[lora])
    return Stepper(model, make_engine(backend, parsed, drafter=None), seed)
