"""Gives one token for each call, on the caller's thread, to programs that run their own loop."""

import threading
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from lockstep.api.params import SamplingParams
from lockstep.api.requests import RequestBuilder
from lockstep.base.errors import GenerationError
from lockstep.engine.engine import Engine
from lockstep.engine.request import Update
from lockstep.loading.model import Model

# No call says that it is an answer's last, so one is given up after some steps with no call: the
# longer it has been read, the more.
_LEAST_IDLE_STEPS, _MOST_IDLE_STEPS = 2, 64


@dataclass
class _Answer:
    tokens: list[int]  # the prompt, and what the caller has read
    temperature: float
    unread: deque[Update] = field(default_factory=deque)
    num_idle_steps: int = 0
    patience: int = _LEAST_IDLE_STEPS


class Stepper:
    """Takes a call with new tokens as a request, and one with an answer's tokens as reading on.

    The engine steps only while a call waits, and then all open answers share the batch.
    """

    def __init__(self, model: Model, engine: Engine, seed: int | None) -> None:
        self._model, self._engine, self._seed = model, engine, seed
        self._builder = RequestBuilder(model)
        self._answers: dict[int, _Answer] = {}  # by request id
        self._lock = threading.Lock()

    def __call__(
        self, tokens: Sequence[int], temperature: float = 0.0, new_request: bool = False
    ) -> int:
        """`new_request` changes nothing: the tokens say which answer is meant."""
        with self._lock:
            request_id = self._find(tokens, temperature)
            answer = self._answers[request_id]
            while not answer.unread:
                self._step(answer)
            answer.num_idle_steps, answer.patience = 0, min(_MOST_IDLE_STEPS, answer.patience + 1)
            if (update := answer.unread.popleft()).is_final:
                del self._answers[request_id]
            if update.error is not None:
                raise GenerationError(update.error)
            answer.tokens.append(update.tokens[0].token_id)
            return answer.tokens[-1]

    def _find(self, tokens: Sequence[int], temperature: float) -> int:
        """Returns the request that has got to these tokens, or else starts one."""
        known = list(tokens) if isinstance(tokens, Collection) else None
        for request_id, answer in self._answers.items():
            if (answer.temperature, answer.tokens) == (temperature, known):
                return request_id
        prompt = self._builder.prompt_ids(tokens)
        room = max(1, self._model.max_context - len(prompt))
        params = SamplingParams(max_tokens=room, temperature=temperature, seed=self._seed)
        (request,) = self._builder.choices(prompt, params)
        self._engine.scheduler.add(request)
        self._answers[request.id] = _Answer(list(prompt), temperature)
        return request.id

    def _step(self, awaited: _Answer) -> None:
        for update in self._engine.step():
            self._answers[update.request_id].unread.append(update)
        for request_id, answer in list(self._answers.items()):
            answer.num_idle_steps += 1
            if answer.num_idle_steps > answer.patience and answer is not awaited:
                self._engine.scheduler.remove(request_id)
                del self._answers[request_id]
