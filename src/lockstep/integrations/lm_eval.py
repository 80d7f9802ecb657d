"""Lockstep as a model of lm-evaluation-harness. Importing this registers it as "lockstep".

Texts are tokenised, cut and windowed as by the harness's `hf` model, so that scores compare.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from typing import Any, Self

import lm_eval.models  # noqa: F401 - the built-in models register only while none is
import numpy as np
from lm_eval import utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import warning_once

from lockstep.api.llm import LLM
from lockstep.api.params import MAX_SEED, SamplingParams
from lockstep.base.checks import Checker
from lockstep.base.errors import ModelError, RequestError
from lockstep.base.options import EngineOptions
from lockstep.base.progress import progress_bar
from lockstep.text.conversation import Ending
from lockstep.text.prompts.clock import today

# Enough to keep the engine full, and few enough that their logprobs take little memory.
_REQUESTS_PER_CALL = 128
_DEFAULT_SEED = 1234  # the harness's own default
_SAMPLING_KEYS = {"temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty"}
_SAMPLING_KEYS |= {"frequency_penalty", "presence_penalty"}

_Pair = tuple[list[int], list[int]]  # the ids of a context and of its continuation

_check = Checker(RequestError)
_log = logging.getLogger("lockstep")


@register_model("lockstep")
class LockstepLM(TemplateLM):  # type: ignore[misc]
    def __init__(
        self,
        pretrained: str,
        *,
        seed: int = _DEFAULT_SEED,
        add_bos_token: bool = True,
        max_length: int | None = None,
        batch_size: object = None,
        max_batch_size: object = None,
        **options: Any,
    ) -> None:
        """Takes the engine options. The batch sizes that other models take change nothing."""
        super().__init__()
        self._name = str(pretrained)
        self._seed = _check.integer("seed", seed, 0, MAX_SEED)
        self._add_bos_token = _check.flag("add_bos_token", add_bos_token)
        # The date is fixed now, so that a run does not notice midnight.
        self._options: Any = options | {"date": str(options.get("date") or today())}
        lora = EngineOptions.parse({"lora": self._options.get("lora")}).sole_lora
        self._llm = LLM(self._name, **self._options).with_lora(lora)
        self._model = self._llm._model
        self._context = self._model.full_context  # whatever the KV cache holds
        if max_length is not None:
            self._context = min(self._context, _check.integer("max_length", max_length, 1) + 1)
        if self._model.end_of_text_id is None:
            raise ModelError(f"{pretrained} names no end-of-text token, and the harness needs one")

    # The harness adds its own `device`, which is "cuda:0" by default and would clash with ours.
    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: dict[str, Any], additional_config: object = None
    ) -> Self:
        arguments: Any = {"seed": _harness_seed()} | arg_dict
        return cls(**arguments)

    @classmethod
    def create_from_arg_string(cls, arg_string: str, additional_config: object = None) -> Self:
        return cls.create_from_arg_obj(utils.simple_parse_args_string(arg_string))

    @property
    def eot_token_id(self) -> Any:
        return self._model.end_of_text_id

    @property
    def prefix_token_id(self) -> Any:
        bos_id = self._model.named_id("bos_token")
        return self.eot_token_id if bos_id is None else bos_id

    @property
    def max_length(self) -> int:
        """Returns the longest input. The harness has the model predict one more token."""
        return self._context - 1

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    def get_model_info(self) -> dict[str, Any]:
        """Returns everything that a score depends on, apart from the task."""
        own = {
            "version": version("lockstep-llm"),
            "device": self._options.get("device") or "cpu",
            "seed": self._seed,
            "max_length": self.max_length,
            "add_bos_token": self._add_bos_token,
            "date": self._options["date"] if self._model.chat_template.reads_date else None,
        }
        fingerprint = self._llm.fingerprint
        return {"system_fingerprint": fingerprint, "model_sha": self._model.commit, "lockstep": own}

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._model.chat_template.source if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        render = self._model.chat_template.render
        ending: Ending = "new turn" if add_generation_prompt else "open"
        try:
            return render(chat_history, ending)
        except RequestError:
            text = render([m for m in chat_history if m["role"] != "system"], ending)
            warning_once(_log, "the chat template refuses system messages, so they are left out")
            return text

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:
            has_bos = string.startswith(self._llm.detokenize([self.prefix_token_id]))
            add_special_tokens = self._add_bos_token and not has_bos
        return self._llm.tokenize(string, add_special_tokens=add_special_tokens)

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], **_: object
    ) -> list[tuple[float, bool]]:
        def remember(index: int, result: tuple[float, bool]) -> None:
            self.cache_hook.add_partial("loglikelihood", requests[index][0], result)

        return self._score([(context, ending) for _, context, ending in requests], remember)

    def loglikelihood_rolling(self, requests: list[Instance], **_: object) -> list[float]:
        windows = [
            [
                utils.make_disjoint_window(window)
                for window in utils.get_rolling_token_windows(
                    self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, 1
                )
            ]
            for request in requests
        ]
        scores = iter(self._score([pair for own in windows for pair in own], lambda *_: None))
        totals = [sum(next(scores)[0] for _ in own) for own in windows]
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: list[Instance], **_: object) -> list[str]:
        # A task with `repeats` lists one instance several times, and wants a sample for each.
        num_repeats: Counter[int] = Counter()
        params = []
        for request in requests:
            params.append(self._sampling_params(request.args[1], num_repeats[id(request)]))
            num_repeats[id(request)] += 1
        prompts = [self.tok_encode(r.args[0]) or [self.prefix_token_id] for r in requests]
        prompts = self._cut_to_fit(prompts, [own.max_tokens or 0 for own in params])
        texts = [""] * len(requests)
        for indices in _calls("Generating", prompts):
            answers = self._llm.generate(
                [prompts[i] for i in indices], [params[i] for i in indices]
            )
            for index, answer in zip(indices, answers, strict=True):
                texts[index] = answer.text
                self.cache_hook.add_partial("generate_until", requests[index].args, answer.text)
        return texts

    def _score(
        self, pairs: list[_Pair], remember: Callable[[int, tuple[float, bool]], None]
    ) -> list[tuple[float, bool]]:
        for _, ending in pairs:
            _check.integer("a continuation's length", len(ending), 0, self.max_length)
        # A context that is only white space has been moved into its continuation.
        wholes = [(context or [self.prefix_token_id]) + ending for context, ending in pairs]
        prompts = self._cut_to_fit(wholes, [0] * len(pairs))
        results = [(0.0, True)] * len(pairs)
        for indices in _calls("Scoring", prompts):
            scored = self._llm.score([prompts[i] for i in indices], logprobs=1)
            for index, scores in zip(indices, scored, strict=True):
                start = len(prompts[index]) - len(pairs[index][1])
                logprobs: Any = scores.logprobs[start:]
                best = [max(top.values()) for top in scores.top_logprobs[start:] if top]
                results[index] = sum(logprobs), logprobs == best
                remember(index, results[index])
        return results

    def _cut_to_fit(self, prompts: list[list[int]], reserves: list[int]) -> list[list[int]]:
        """Truncates the prompts on the left, as the harness's own models do."""
        context = self._context
        _check.integer("max_gen_toks", max(reserves, default=0), 0, context - 1)
        cut = [ids[reserve - context :] for ids, reserve in zip(prompts, reserves, strict=True)]
        if num_cut := sum(1 for a, b in zip(cut, prompts, strict=True) if len(a) < len(b)):
            _log.warning("%d prompts lose their start to fit the context of %d", num_cut, context)
        return cut

    def _sampling_params(self, generation_kwargs: dict[str, Any], repeat: int) -> SamplingParams:
        given = dict(normalize_gen_kwargs(generation_kwargs))
        if not given.pop("do_sample"):
            given["temperature"] = 0
        if given.pop("num_beams", 1) != 1:
            raise RequestError("num_beams in a task's generation_kwargs is not supported")
        params = {
            "max_tokens": given.pop("max_gen_toks"),
            "stop": [stop for stop in given.pop("until") if stop],
            "seed": given.pop("seed", self._seed) + repeat,
        }
        if unknown := sorted(given.keys() - _SAMPLING_KEYS):
            raise RequestError(f"{unknown[0]} in a task's generation_kwargs is not supported")
        return SamplingParams(**params, **given)


def _harness_seed() -> int:
    """Recovers the harness's seed from NumPy, since the harness does not pass it to a model."""
    state: Any = np.random.get_state()
    seed = int(state[1][0])
    fresh: Any = np.random.RandomState(seed).get_state()
    return seed if np.array_equal(state[1], fresh[1]) else _DEFAULT_SEED


def _calls(label: str, prompts: Sequence[list[int]]) -> Iterator[list[int]]:
    """Yields batches of indices, sorted by prompt so that shared prefixes stay cached."""
    order = sorted(range(len(prompts)), key=prompts.__getitem__)
    with progress_bar(label, len(order)) as advance:
        for start in range(0, len(order), _REQUESTS_PER_CALL):
            yield (indices := order[start : start + _REQUESTS_PER_CALL])
            advance(len(indices))
