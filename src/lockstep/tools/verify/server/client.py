"""Finds out what a server takes, and puts questions to it in that form."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lockstep.tools.verify.answers import Answer
from lockstep.tools.verify.server.connection import Connection
from lockstep.tools.verify.server.wire import Reply, ServerError, read_model_names

_NUM_ALTERNATIVES = 3
_NO_SUCH_ROUTE = (404, 405)
# A field may be turned down with any of these; 200 stands for an error in the body.
_REFUSALS = (200, 400, 422, 500, 501)


class Question(NamedTuple):
    prompt: str
    seed: int | None = None  # None: greedy
    max_tokens: int = 24


@dataclass(frozen=True)
class ServedAnswer(Answer):
    num_cached_tokens: int | None = None
    arrivals: Sequence[float] = field(default=())  # of a stream's chunks, by the monotonic clock


class Client:
    def __init__(self, connection: Connection, model: str | None) -> None:
        self._connection = connection
        self.model = model or self._first_model()
        self.fingerprints: set[str] = set()
        self._fields: set[str] = set()  # the optional ones that the server takes
        self._find_route()
        self.route = connection.describe(self._path)
        self.has_logprobs = self._try("logprobs") and bool(self.ask(_PROBE).tokens)
        self.takes_seed = self._try("seed")
        # These keep a request out of the prefix cache: in vLLM and Lockstep, and in llama-server.
        self._try("cache_salt")
        self._try("cache_prompt")

    def ask(self, question: Question, *, salt: str | None = None, **more: Any) -> ServedAnswer:
        """Returns one answer. Where the server allows, only equal salts share its cache."""
        return self.ask_all([question], salt, more)[0]

    def ask_all(
        self, questions: Sequence[Question], salt: str | None = None, more: Any = ()
    ) -> list[ServedAnswer]:
        """Asks all questions in one request, with the options of the first."""
        body = self._body(questions[0], salt) | dict(more)
        if len(questions) > 1:
            body["prompt"] = [question.prompt for question in questions]
        reply = Reply()
        reply.add(self._connection.fetch(self._path, body))
        return self._answers(questions, reply, ())

    def stream(self, question: Question) -> ServedAnswer:
        reply, arrivals = Reply(), []
        body = self._body(question, None) | {"stream": True}
        for data in self._connection.events(self._path, body):
            if data == "[DONE]":
                reply.is_finished = True
            elif reply.add(data):
                arrivals.append(time.monotonic())
        if not reply.is_finished:
            raise ServerError("a stream broke off before its end")
        return self._answers([question], reply, arrivals)[0]

    def _answers(
        self, questions: Sequence[Question], reply: Reply, arrivals: Sequence[float]
    ) -> list[ServedAnswer]:
        if sorted(reply.texts) != list(range(len(questions))):
            raise ServerError(f"{len(reply.texts)} choices came in place of {len(questions)}", 200)
        self.fingerprints.update(filter(None, [reply.fingerprint]))
        cached = reply.num_cached_tokens
        return [
            ServedAnswer(
                x.prompt, x.seed, reply.texts[index], reply.tokens[index], cached, arrivals
            )
            for index, x in enumerate(questions)
        ]

    def _body(self, question: Question, salt: str | None) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self.model, "max_tokens": question.max_tokens}
        body["temperature"] = 0 if question.seed is None else 1
        optional: dict[str, dict[str, Any]] = {
            "logprobs": {"logprobs": _NUM_ALTERNATIVES},
            "seed": {"seed": question.seed or 0},
            "cache_salt": {"cache_salt": salt or secrets.token_hex(16)},
            "cache_prompt": {"cache_prompt": salt is not None},
        }
        if self.is_chat:
            body["messages"] = [{"role": "user", "content": f"Go on with this: {question.prompt}"}]
            optional["logprobs"] = {"logprobs": True, "top_logprobs": _NUM_ALTERNATIVES}
        else:
            body["prompt"] = question.prompt
        for name in self._fields:
            body |= optional[name]
        return body

    def _first_model(self) -> str:
        errors = []
        for base in self._connection.bases:
            try:
                if names := read_model_names(self._connection.fetch(f"{base}/models")):
                    return names[0]
            except ServerError as error:
                errors.append(_if_lacking(error))
        why = f" ({errors[0]})" if errors else ""
        raise ServerError(f"the server lists no model, so name one with --model{why}")

    def _find_route(self) -> None:
        errors = []
        for base in self._connection.bases:
            for route in ("/completions", "/chat/completions"):
                self._path, self.is_chat = base + route, route.startswith("/chat")
                try:
                    self.ask(_PROBE)
                    return
                except ServerError as error:
                    errors.append(_if_lacking(error))
        raise min(errors, key=lambda error: error.status in _NO_SUCH_ROUTE)

    def _try(self, name: str) -> bool:
        self._fields.add(name)
        try:
            self.ask(_PROBE)
        except ServerError as error:
            _if_lacking(error)
            self._fields.remove(name)
        return name in self._fields


def is_refusal(error: ServerError) -> bool:
    """Returns whether the server was reached and took the key, but lacks what was asked for."""
    return error.status in _NO_SUCH_ROUTE + _REFUSALS


def _if_lacking(error: ServerError) -> ServerError:
    if not is_refusal(error):
        raise error
    return error


_PROBE = Question("One, two,", max_tokens=2)
