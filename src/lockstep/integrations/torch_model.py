"""Drives any torch causal model and its tokenizer, one token at a time."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from os.path import commonprefix
from typing import Any

import torch

from lockstep.base.errors import RequestError

# The names that transformers has used for the KV cache, as an argument and as an output.
_CACHE_NAMES = ("cache", "past_key_values")
_CONTEXT_KEYS = ("max_seq_len", "max_position_embeddings", "n_positions", "n_ctx")


def _unwrapped(model: Any) -> Any:
    """Returns the model inside the wrappers of torch.compile, data parallelism and PEFT."""
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    if hasattr(model, "_orig_mod"):
        return _unwrapped(model._orig_mod)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


class TorchModel:
    """A torch model with the KV cache of one answer."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model = model
        self._tokenizer = tokenizer
        inner = _unwrapped(model)
        self._config = getattr(inner, "config", None)
        self._modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
        weights = model.parameters() if self._modules else ()
        self._device = next((weight.device for weight in weights), None)
        parameters = inspect.signature(getattr(inner, "forward", inner)).parameters
        wishes = {"use_cache": True, "logits_to_keep": 1}
        self._arguments: dict[str, Any] = {k: v for k, v in wishes.items() if k in parameters}
        self._cache_name = next((name for name in _CACHE_NAMES if name in parameters), None)
        self._num_cached = 0

        self.eos_ids: set[int | None] = set()
        for source in (tokenizer, self._config, getattr(inner, "generation_config", None)):
            ids = getattr(source, "eos_token_id", None)
            self.eos_ids.update(ids if isinstance(ids, list | tuple) else [ids])

    def encode(self, text: str, max_tokens: int) -> list[int]:
        """Returns a prompt's ids, if the answer fits the context. An empty text becomes BOS."""
        encoded = self._tokenizer.encode(text)
        ids = list(getattr(encoded, "ids", encoded))
        if not ids:
            if (bos_id := getattr(self._tokenizer, "bos_token_id", None)) is None:
                raise RequestError(
                    "the prompt is empty, and the tokenizer has no BOS to start from"
                )
            ids = [bos_id]
        context = next(filter(None, (getattr(self._config, k, None) for k in _CONTEXT_KEYS)), None)
        if context is not None and len(ids) + max_tokens > context:
            raise RequestError(
                f"the prompt's {len(ids)} tokens and max_tokens_generated of {max_tokens} "
                f"do not fit the context of {context}"
            )
        return ids

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Turns gradients and dropout off, and afterwards restores each module's mode."""
        training = [module for module in self._modules if module.training]
        try:
            for module in training:
                module.training = False
            with torch.no_grad():
                yield
        finally:
            for module in training:
                module.training = True

    def next_logits(self, ids: list[int]) -> Any:
        """Returns the logits after `ids`, which must extend those of the previous call."""
        new_ids = torch.tensor([ids[self._num_cached :]], device=self._device)
        output = self._model(new_ids, **self._arguments)
        if self._cache_name and (cache := getattr(output, self._cache_name, None)) is not None:
            self._arguments[self._cache_name], self._num_cached = cache, len(ids)
        logits = output[0] if isinstance(output, tuple) else getattr(output, "logits", output)
        return logits[0, -1]

    def text_after(self, prompt: list[int], ids: list[int]) -> str:
        """Returns the answer's text, decoded with its prompt so that a leading space is kept."""
        before, whole = self._tokenizer.decode(prompt), self._tokenizer.decode(ids)
        return str(whole[len(commonprefix([before, whole])) :])  # noqa: RUF071
