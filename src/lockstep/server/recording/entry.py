"""Writes a finished request as its two lines of a recording.

This is a stored format: tests/data/record-v1 must always be audited, and appended to.
"""

import datetime
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from lockstep.api.answers import Reader
from lockstep.api.turns import parts_in
from lockstep.loading.model import Model
from lockstep.server.bodies import Json, parse_as
from lockstep.server.redacting import CONTENT, without_secrets
from lockstep.server.settings import ServerSettings
from lockstep.server.wire import encode, on_one_line

VERSION = 1  # of a batch's records, which these extend
ID_PREFIX = "rec_"

_NO_SEED = (b"null", b"-1")


class Transcript(NamedTuple):
    """How a dialect puts a request into the batch format. It is used on the recorder's thread."""

    url: str
    readers: Sequence[Reader[Any]]
    # From each reader's joined pieces to the whole answer's JSON. None if it was never complete.
    answer: Callable[[list[Any]], bytes | None]
    # From the body that was sent to one that gives the same answer in a batch.
    body: Callable[[Json], Json] = dict


@dataclass(frozen=True)
class Entry:
    request_id: str
    model: Model  # with the weights that answered
    date: datetime.date  # as the chat template saw it
    data: bytearray  # the body
    transcript: Transcript
    pieces: list[list[Any]]  # of each reader
    failure: str | None  # an error's code

    def lines(self, settings: ServerSettings) -> tuple[bytes, bytes]:
        id, readers, model = ID_PREFIX + self.request_id, self.transcript.readers, self.model
        body = self._body(settings.max_json_depth)
        is_chat = self.transcript.url != "/v1/completions" and not model.embedder
        if is_chat and model.chat_template.reads_date:
            body["date"] = self.date  # so that a batch gives the same answer on another day
        request = {"custom_id": id, "method": "POST", "url": self.transcript.url, "body": body}
        origin = {
            "model": settings.served_model_name,
            "fingerprint": model.fingerprint,
            "max_context": model.full_context,
            "seed": readers[0].request.sampling.seed,
            "date": self.date,
            "token_ids": [
                [token.token_id for part in parts_in(own) for token in part.tokens]
                for own in self.pieces
            ],
        }
        if (answer := self._answer()) is None:
            record = unfinished(id, self.failure or "cancelled", origin)
        else:
            reply = {"status_code": 200, "request_id": self.request_id, "body": msgspec.Raw(answer)}
            record = _record(id, reply, None, origin)
        # The client's own JSON is passed on unparsed, so its line breaks must be removed.
        return on_one_line(msgspec.json.format(encode(request), indent=-1)) + b"\n", record

    def _body(self, max_depth: int) -> Json:
        sent = parse_as(dict[str, msgspec.Raw], self.data, max_depth)
        opened = {key: msgspec.json.decode(sent[key]) for key in sent.keys() - CONTENT}
        body: Json = without_secrets(self.transcript.body(sent | opened))
        # Repeats of an unseeded prompt get different seeds, which one `seed` cannot express.
        requests = (reader.request for reader in self.transcript.readers)
        seeds = {request.sampling.seed for request in requests if not request.is_pooled}
        if len(seeds) == 1 and encode(body.get("seed")) in _NO_SEED:
            body["seed"] = seeds.pop()
        return body

    def _answer(self) -> bytes | None:
        """Returns the answer's JSON if it was completed, even if the client then left."""
        choices = list(zip(self.transcript.readers, self.pieces, strict=True))
        is_whole = all(own and reader.is_last(own[-1]) for reader, own in choices)
        if not is_whole or self.failure not in (None, "cancelled"):
            return None
        return self.transcript.answer([reader.join(own) for reader, own in choices])


def unfinished(id: str, code: str, origin: Json) -> bytes:
    message = "the record has no whole answer"
    return _record(
        id, None, {"code": code, "message": message, "param": None, "line": None}, origin
    )


def _record(id: str, reply: Json | None, error: Json | None, origin: Json) -> bytes:
    record = {"id": id, "custom_id": id, "response": reply, "error": error}
    return on_one_line(encode(record | {"lockstep": {"version": VERSION, **origin}})) + b"\n"
