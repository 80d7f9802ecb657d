"""A loaded model with its cases, and the answers that each of them gets alone."""

import gc
import hashlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lockstep.backends.loaded import LoadedBackend
from lockstep.base.errors import CardError, OptionError
from lockstep.base.options import EngineOptions
from lockstep.engine.request import Request, TokenScore
from lockstep.loading.blueprint import read_blueprint
from lockstep.loading.model import Capacity, build_model, load_backend
from lockstep.tools.verify.answers import Answer, Pair, Token
from lockstep.tools.verify.model import cases
from lockstep.tools.verify.model.rig import Results, Rig
from lockstep.tools.verify.rows import NotApplicableError


class Subject:
    def __init__(self, name: str, options: EngineOptions) -> None:
        blueprint = read_blueprint(name, options)
        self.name, self.options = name, blueprint.options
        self.backend = load_backend(blueprint)
        self.graph, self.is_quantized = blueprint.graph, blueprint.is_quantized
        self.model = build_model(blueprint, Capacity.of(self.backend))
        writer = cases.CaseWriter(self.model, blueprint.source.graph.max_context)
        # Requests take the adapters and the base model by turns, so every axis mixes them.
        turns = itertools.cycle([*self.model.adapters.values(), None])
        self.cases = cases.Cases(*(replace(x, adapter=next(turns)) for x in writer.cases()))
        self.neighbours = [replace(x, adapter=next(turns)) for x in writer.neighbours()]
        first = next(iter(self.model.adapters.values()), None)
        with_images, rig = [replace(x, adapter=first) for x in writer.with_images()], self.rig()
        self.image_cases, self.image_neighbours = with_images[:1], with_images[1:]
        results = rig.one_by_one([*self.cases, *self.image_cases])
        self.alone = {request.id: own.tokens for request, own in results}
        self._vectors = {request.id: own.vector for request, own in results}
        self.cuts_alone = {cut for step in rig.steps for cut in step.cuts}

    @property
    def digest(self) -> str:
        return self.digest_of(self.cases)

    def digest_of(self, requests: Sequence[Request]) -> str:
        answers = [self._answer(request, self.alone[request.id]) for request in requests]
        contents: object = [[(token.id, token.bits) for token in x.tokens] for x in answers]
        if self.model.embedder:
            contents = [vector.hex() for vector in self._vectors.values()]
        return f"v{cases.VERSION}_" + hashlib.sha256(json.dumps(contents).encode()).hexdigest()[:32]

    def rig(self, **settings: Any) -> Rig:
        """A new engine on the loaded weights."""
        return Rig(self.backend, self.options.max_batch_tokens, **settings)

    def pairs(self, results: Results) -> list[Pair]:
        """Each with its answer alone, or the start of that if it asked for fewer tokens."""
        return [
            self._pair_of_vectors(request, outcome.vector)
            if request.is_pooled
            else self.pair(request, self.alone[request.id][: request.max_tokens], outcome.tokens)
            for request, outcome in results
            if request.id in self.alone
        ]

    def pair(
        self, request: Request, expected: Sequence[TokenScore], actual: Sequence[TokenScore]
    ) -> Pair:
        return self._answer(request, expected), self._answer(request, actual)

    def unload(self) -> None:
        """So that a model that fills the memory can be loaded again."""
        vars(self).pop("backend", None)
        gc.collect()
        if self.options.device == "cuda":
            from lockstep.backends.cuda.device import Device

            Device().free_bytes()  # which has torch give back what it keeps, for other processes

    def reload(self, **changes: Any) -> LoadedBackend:
        self.unload()
        try:
            self.backend = load_backend(read_blueprint(self.name, replace(self.options, **changes)))
        except CardError:
            raise
        except OptionError as error:
            raise NotApplicableError(str(error)) from None
        return self.backend

    def _pair_of_vectors(self, request: Request, actual: bytes) -> Pair:
        """A vector's bytes in hex stand for an answer's text."""
        blank, expected = self._answer(request, ()), self._vectors[request.id]
        return replace(blank, text=expected.hex()), replace(blank, text=actual.hex())

    def _answer(self, request: Request, scores: Sequence[TokenScore]) -> Answer:
        tokenizer = self.model.tokenizer
        tokens = [
            Token(tokenizer.token_bytes(id).decode(errors="replace"), id, logprob, alternatives)
            for id, logprob, alternatives in scores
        ]
        seed = request.sampling.seed if cases.is_sampled(request) else None
        prompt = tokenizer.decode(request.prompt) or str(list(request.prompt))
        return Answer(prompt, seed, "".join(token.text for token in tokens), tokens)
