"""What `LLM` and `AsyncLLM` share: the loaded model, its engine, and the checks of each call."""

import copy
import functools
import numbers
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, Unpack

from lockstep.api.answers import BeamReader, ChoiceReader, Piece, Reader, ScoreReader
from lockstep.api.call import Call
from lockstep.api.embedding import Embedding
from lockstep.api.params import SamplingParams, date_of, grammar_of
from lockstep.api.requests import Conventions, RequestBuilder
from lockstep.api.results import Beam, Completion, PromptScores
from lockstep.api.tools import Tools, offering
from lockstep.api.turns import ChatChoiceReader, Turn
from lockstep.api.versions import Version, Versions
from lockstep.base.checks import Checker
from lockstep.base.errors import RequestError, naming_prompt
from lockstep.base.options import EngineArguments, EngineOptions
from lockstep.engine.adapter import Adapter
from lockstep.loading.model import Model
from lockstep.loading.starting import Started, load_blueprint, load_weights, start_here
from lockstep.loading.updating import read_update
from lockstep.media.modalities import Kind
from lockstep.text.conversation import Conversation, Message

Prompt = str | Sequence[int]
Prompts = Prompt | Sequence[Prompt]
Conversations = Sequence[Message] | Sequence[Sequence[Message]]
Params = SamplingParams | Sequence[SamplingParams] | None

_check = Checker(RequestError)


class BaseLLM:
    def __init__(self, model: str | os.PathLike[str], **options: Unpack[EngineArguments]) -> None:
        """Loads a hub id, a folder or a GGUF file. docs/options.md lists the options."""
        load = functools.partial(load_weights, model)
        first, engine, _ = start_here(load, EngineOptions.parse(options))
        self._versions = Versions(first, engine, RequestBuilder)
        weakref.finalize(self, self._versions.close)
        self._adapter: Adapter | None = None
        self._parent: BaseLLM | None = None

    def with_lora(self, name: str | None) -> Self:
        """Returns this engine as it is with that adapter, or with none. Closing one closes both."""
        view = copy.copy(self)
        view._adapter = None if name is None else self._versions.adapter(name)
        view._parent = self  # whose end would close the engine
        return view

    def _version(self, lora: str | None = None) -> Version:
        adapter = self._adapter if lora is None else self._versions.adapter(lora)
        return self._versions.current.adapted(adapter)

    @property
    def _model(self) -> Model:
        return self._version().model

    @property
    def _builder(self) -> RequestBuilder:
        return self._version().builder

    @property
    def fingerprint(self) -> str:
        """Identifies the model and arithmetic. With equal requests and seeds, it fixes the bits."""
        return self._model.fingerprint

    @property
    def max_context(self) -> int:
        """Returns how many tokens a prompt and its answer may have together."""
        return self._model.max_context

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Returns the token ids that this text has as a prompt."""
        text = _check.text("the text", text)
        add_special_tokens = _check.flag("add_special_tokens", add_special_tokens)
        return self._model.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def tokenize_chat(self, messages: Sequence[Message], *, tools: Tools = None) -> list[int]:
        """Returns the token ids of the prompt for the assistant's next turn."""
        return Turn(self._builder, self._model, Conversation(messages, **offering(tools))).prompt

    def detokenize(self, token_ids: Sequence[int]) -> str:
        ids = self._builder.token_ids("a token id", _check.items("token_ids", token_ids))
        return self._model.tokenizer.decode(ids)

    def token_bytes(self, token_id: int) -> bytes:
        """Returns the bytes that a token adds to a text, which may be part of a character."""
        return self._model.tokenizer.token_bytes(*self._builder.token_ids("token_id", [token_id]))

    def runs(
        self, token_ids: Sequence[int], *, after: Sequence[int] = ()
    ) -> list[tuple[Kind, list[int]]]:
        """Splits ids into runs of one kind, and video into frames. `after` is what came before."""
        ids = self._builder.token_ids("a token id", _check.items("token_ids", token_ids))
        before = self._builder.token_ids("a token id", _check.items("after", after))
        runs = self._model.modalities.runs(ids, before)
        return [(kind, ids[start:stop]) for kind, start, stop in runs]

    def close(self) -> None:
        """Frees the weights and the KV cache. Requests that are still running fail."""
        self._versions.close()

    def _update(self, path: str | os.PathLike[str]) -> str:
        def start(running: Model) -> Started:
            return start_here(lambda _: load_blueprint(read_update(path, running)), running.options)

        return self._versions.update(start).model.fingerprint

    def _generation(self, prompts: Prompts, params: Params) -> Call[Completion]:
        return self._completions(_as_batch(prompts), self._continuations, params)

    def _streaming(
        self, prompt: Prompt | Sequence[Message], params: SamplingParams | None
    ) -> Call[Completion]:
        is_chat = isinstance(prompt, Sequence) and isinstance(next(iter(prompt), 0), Mapping)
        return self._completions(
            [prompt], self._replies if is_chat else self._continuations, params
        )

    def _chatting(
        self, messages: Conversations, params: Params, tools: Tools, tool_choice: str
    ) -> Call[Completion]:
        replies = functools.partial(self._replies, **offering(tools, tool_choice))
        items = list(_check.items("messages", messages))
        is_batch = bool(items) and isinstance(items[0], list | tuple)
        return self._completions(items if is_batch else [items], replies, params)

    def _scoring(self, prompts: Prompts, logprobs: int) -> Call[PromptScores]:
        count = _check.integer("logprobs", logprobs, 0, self._model.vocab_size)
        params = SamplingParams(max_tokens=0, prompt_logprobs=count)

        def readers(_: int, prompt: object) -> list[Reader[PromptScores]]:
            (request,) = self._builder.choices(self._builder.prompt_ids(prompt), params)
            return [ScoreReader(request)]

        return self._call(_as_batch(prompts), readers)

    def _embedding(self, texts: Prompts, **options: Any) -> tuple[Embedding, Call[bytes]]:
        embedding = Embedding(self._model, self._builder, **options)
        batch = (
            _as_batch(texts) if isinstance(texts, str) or len(_check.items("texts", texts)) else []
        )
        return embedding, self._call([batch], lambda *_: [*embedding.of_texts(batch)])

    def _reranking(
        self, query: str, documents: Sequence[str], truncate: bool | int
    ) -> tuple[Embedding, Call[bytes]]:
        embedding = Embedding(self._model, self._builder, is_reranking=True, truncate=truncate)
        batch = list(_check.items("documents", documents))
        return embedding, self._call([batch], lambda *_: [*embedding.of_pairs(query, batch)])

    def _searching(
        self,
        prompts: Prompts,
        width: int,
        max_tokens: int,
        length_penalty: float,
        stop_token_ids: Sequence[int],
        ignore_eos: bool,
    ) -> Call[list[Beam]]:
        params = SamplingParams(
            max_tokens=max_tokens, stop_token_ids=stop_token_ids, ignore_eos=ignore_eos
        )

        def readers(index: int, prompt: object) -> list[Reader[list[Beam]]]:
            ids = self._builder.prompt_ids(prompt)
            request = self._builder.beam_search(ids, width, length_penalty, params)
            return [BeamReader(self._model, request, index)]

        return self._call(_as_batch(prompts), readers)

    def _completions(
        self,
        prompts: Sequence[object],
        readers: Callable[[int, Any, SamplingParams], list[Reader[Completion]]],
        params: Params,
    ) -> Call[Completion]:
        each = _params_for(len(prompts), params)
        return self._call(prompts, lambda index, prompt: readers(index, prompt, each[index]))

    def _continuations(
        self, index: int, prompt: object, params: SamplingParams
    ) -> list[Reader[Completion]]:
        model, _, builder = self._version(params.lora)
        ids = builder.prompt_ids(prompt)
        params = builder.with_defaults(params, ids)
        requests = builder.choices(ids, params)
        return [ChoiceReader(model, request, index, params) for request in requests]

    def _replies(
        self, index: int, messages: Sequence[Message], params: SamplingParams, **offer: Any
    ) -> list[Reader[Completion]]:
        asked = Conversation(messages, grammar=grammar_of(params), date=date_of(params), **offer)
        model, _, builder = self._version(params.lora)
        turn = Turn(builder, model, asked)
        conventions = Conventions(grammar=turn.grammar, tiles=turn.tiles)
        params = builder.with_defaults(params, turn.prompt, conventions)
        requests = builder.choices(turn.prompt, params, conventions)
        return [ChatChoiceReader(model, request, index, params, turn) for request in requests]

    def _call(
        self, prompts: Sequence[object], build: Callable[[int, object], list[Reader[Piece]]]
    ) -> Call[Piece]:
        """Checks every prompt before any of them runs."""
        while True:
            built_for = self._versions.current
            readers: list[Reader[Piece]] = []
            for index, prompt in enumerate(prompts):
                with naming_prompt(index, len(prompts)):
                    readers += build(index, prompt)
            held = self._versions.hold()
            call = Call(held.engine, readers)
            # It acts once: at the call's end, or when a stream that never began is dropped.
            call.on_end = weakref.finalize(call, self._versions.release, held.engine)
            if held is built_for:
                return call
            call.cancel()  # new weights came meanwhile, so the readers may be of either


def _as_batch(prompts: object) -> list[object]:
    """Returns a list of prompts, given either one prompt (text or ids) or a list."""
    if isinstance(prompts, str):
        return [prompts]
    items = _check.items("prompts", prompts)
    # An empty list counts as one empty prompt, which is refused.
    return [items] if isinstance(next(iter(items), 0), numbers.Number) else list(items)


def _params_for(num_prompts: int, params: object) -> list[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * num_prompts
    if not isinstance(params, Sequence) or not all(isinstance(p, SamplingParams) for p in params):
        raise _check.refuse(
            "params", "a SamplingParams, or a list with one for each prompt", params
        )
    if len(params) != num_prompts:
        raise RequestError(f"there are {num_prompts} prompts and {len(params)} SamplingParams")
    return list(params)
