"""Judges one request and its record, by answering it again with the logged tokens as a draft."""

import datetime
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from lockstep.api.answers import Piece, Reader
from lockstep.api.params import MAX_SEED
from lockstep.base.checks import shown
from lockstep.loading.fingerprints import split_fingerprint
from lockstep.server.anthropic.answering import as_if_uncached
from lockstep.server.bodies import Json
from lockstep.server.errors import ApiError
from lockstep.server.fields import Fields
from lockstep.server.openai import embeddings
from lockstep.server.openai.completions import as_batch
from lockstep.server.openai.conversations import is_from_text_generation
from lockstep.server.run import Run
from lockstep.server.service import Service
from lockstep.tools.audit.claims import Claim, read_claims
from lockstep.tools.audit.comparing import first_difference
from lockstep.tools.audit.findings import Divergence, Finding, Token
from lockstep.tools.audit.log import Logged, read_logged
from lockstep.tools.audit.pairing import Pair
from lockstep.tools.audit.watcher import Watcher
from lockstep.tools.batch.answering import Answerer, LineExchange
from lockstep.tools.batch.lines import Line


def screen(pair: Pair) -> Finding | Logged:
    """Returns the finding if it needs no model, and otherwise the record to check."""
    line, entry, found = pair.line, pair.entry, finding_for(pair)
    if pair.is_torn:
        return found("torn", "the file ends in the middle of this line")
    if entry is None:
        cause = f"; {line.problem.message}" if line and line.problem else ""
        return found("no_answer", f"the log has no record of it{cause}")
    try:
        logged = read_logged(entry.text)
    except ValueError as error:
        return found("unchecked", f"the log's line {error}")
    if line is None:
        return found("no_request", "no request has this custom_id, or an earlier record took it")
    if logged.answer is None and not any(logged.origin.token_ids or ()):
        return found("failed", f"the log has the error {shown(logged.error_code)}")
    if line.problem is not None:
        return found("unchecked", f"the request cannot be read: {line.problem.message}")
    return logged


def finding_for(pair: Pair) -> "functools.partial[Finding]":
    line, entry = pair.line, pair.entry
    custom_id = line.custom_id if line else entry and entry.custom_id
    return functools.partial(
        Finding, custom_id, line.number if line else None, entry.number if entry else None
    )


async def check(
    answerer: Answerer, pair: Pair, logged: Logged, date: datetime.date | None
) -> Finding:
    """Answers the request again, and judges the record. A given `date` overrides the log's."""
    line, found = pair.line, finding_for(pair)
    assert line is not None
    seed = 0 if line.url in embeddings.PATHS else logged.seed
    if not (type(seed) is int and 0 <= seed <= MAX_SEED):
        return found("unchecked", "the answer does not give its seed")

    _, digest = split_fingerprint(logged.fingerprint or "")
    adapters = answerer.service.versions.adapters
    name = next((name for name, x in adapters.items() if x.digest == digest), None)
    if name is None and logged.fingerprint != logged.base_fingerprint:
        return found("other_fingerprint", f"it has the adapter {digest!r:.40}; give it as --lora")

    exchange = _AuditExchange(answerer.service, line, logged, seed)
    if name is not None:
        exchange.use_adapter(name, adapters[name])
    if logged.date is not None and date in (None, logged.date):
        exchange.date = datetime.datetime.combine(logged.date, logged.origin.time)
    finding = await _answer_again(answerer, exchange, logged, found)
    context = logged.origin.max_context
    if finding.verdict == "differs" and context not in (None, answerer.origin.max_context):
        cause = f"it was answered with another context, so give --max-context {context}"
        return found("unchecked", f"{finding.message}; {cause}", finding.token, finding.field)
    return finding


async def _answer_again(
    answerer: Answerer,
    exchange: "_AuditExchange",
    logged: Logged,
    found: "functools.partial[Finding]",
) -> Finding:
    try:
        answer = await answerer.ask(exchange)
    except ApiError as error:
        return found("unchecked", f"this run cannot answer the request: {error.message}")
    for watcher in exchange.watchers:
        if watcher.divergence is not None:
            return found("differs", _describe(watcher.divergence), token=watcher.divergence)
    num_tokens = sum(len(watcher.token_ids) for watcher in exchange.watchers)
    if (count := len(logged.origin.token_ids or ())) > (num_choices := len(exchange.watchers)):
        return found("differs", f"the log has ids of {count} choices, and not of {num_choices}")
    if logged.answer is None:
        message = f"it ended with {shown(logged.error_code)}, and its tokens so far are right"
        return found("partial", message, num_tokens=num_tokens)
    actual = {key: msgspec.json.decode(value) for key, value in answer.items()}
    if "date" not in logged.answer:  # the format does not require it
        actual.pop("date", None)
    if (
        field := first_difference(as_if_uncached(logged.answer), as_if_uncached(actual))
    ) is not None:
        values = f"the log has {shown(field.logged)}, and the model gives {shown(field.actual)}"
        return found("differs", f"{field.path!r:.200}: {values}", field=field)
    return found("confirmed", num_tokens=num_tokens)


def _describe(divergence: Divergence) -> str:
    def words(token: Token | None, verb: str) -> str:
        if token is None:
            return "has ended"
        return f"{verb} {token.text!r}" + ("" if token.id is None else f" (id {token.id})")

    return (
        f"token {divergence.index} of choice {divergence.choice}: the log "
        f"{words(divergence.logged, 'has')}, and the model {words(divergence.actual, 'gives')}"
    )


class _AuditExchange(LineExchange):
    def __init__(self, service: Service, line: Line, logged: Logged, seed: int) -> None:
        super().__init__(service, line, seed)
        self.watchers: list[Watcher[Any]] = []
        self._logged = logged
        self._values: Json = {}

    async def json(self) -> Json:
        """Returns the body without the model's name, since the fingerprint identifies it."""
        values = self._values = await super().json()
        return values if is_from_text_generation(values) else values | {"model": None}

    def check_fields(self, fields: Fields, values: Mapping[str, Any]) -> None:
        """Accepts any field, since a server that answered despite a misnamed one ignored it."""

    def start(self, readers: Sequence[Reader[Piece]], *, stream: bool = False) -> Run[Piece]:
        claims = read_claims(self._logged)[: len(readers)]
        claims += [Claim([], {})] * (len(readers) - len(claims))
        self.watchers = [
            Watcher(self.service.model, reader, self._without_echo(claim, index, reader), index)
            for index, (reader, claim) in enumerate(zip(readers, claims, strict=True))
        ]
        return super().start(self.watchers, stream=stream)

    def _without_echo(self, claim: Claim, index: int, reader: Reader[Any]) -> Claim:
        values = self._values
        if self.url != "/v1/completions" or not values.get("echo") or not claim.texts:
            return claim
        prompt = as_batch(values["prompt"])[index // (values.get("n") or 1)]
        decode = self.service.model.tokenizer.decode
        echo = prompt if isinstance(prompt, str) else decode(reader.request.prompt)
        return replace(claim, texts={"text": claim.texts["text"][len(echo) :]})
