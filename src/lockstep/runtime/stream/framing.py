"""Turns a request's updates into entries, and back."""

from collections.abc import Sequence
from itertools import repeat

import msgspec

from lockstep.engine.request import Request, TokenScore, Update
from lockstep.media.modalities import Kind, Modalities
from lockstep.runtime.stream.frames import Entry, PackedScores
from lockstep.runtime.stream.grouping import Grouper


class Framer:
    """Turns one request's updates into entries, holding video back until its frame is whole."""

    def __init__(self, id: int, request: Request, modalities: Modalities) -> None:
        self._id = id
        known = [*request.prompt, *request.answered] if modalities.frame_tokens else ()
        self._grouper = Grouper(modalities, known)
        self._wants_alternatives = request.sampling.num_alternatives > 0
        self._num_prompt_alternatives = request.num_prompt_alternatives or 0
        self._first: Update | None = None
        self._num_entries = self._num_drafted = self._num_accepted = 0

    def entries(self, update: Update) -> list[Entry]:
        self._first = self._first or update
        self._num_drafted += update.num_drafted
        self._num_accepted += update.num_accepted
        is_final = update.is_final
        groups = self._grouper.add(update.tokens, is_last=is_final)
        entries = [self._entry(kind, tokens) for kind, tokens in groups]
        if is_final:
            if update.error is not None or not entries:  # an error has an entry of its own
                entries.append(self._entry("text", ()))
            last = entries[-1]
            last.finish_reason, last.error = update.finish_reason, update.error
            last.beams, last.vector = update.hypotheses, update.vector
        return entries

    def _entry(self, kind: Kind, tokens: Sequence[TokenScore]) -> Entry:
        ids, logprobs = [x.token_id for x in tokens], [x.logprob for x in tokens]
        entry = Entry(self._id, self._num_entries, kind, ids, logprobs)
        if self._wants_alternatives:
            entry.alternatives = [token.alternatives for token in tokens]
        if self._num_drafted:
            entry.drafted, entry.accepted = self._num_drafted, self._num_accepted
            self._num_drafted = self._num_accepted = 0
        if self._num_entries == 0 and self._first is not None:
            if self._first.prompt_scores:
                entry.prompt_scores = self._pack(self._first.prompt_scores)
            entry.cached = self._first.num_cached_tokens
        self._num_entries += 1
        return entry

    def _pack(self, scores: Sequence[TokenScore]) -> msgspec.Raw:
        if isinstance(scores, PackedScores):
            return scores.data
        count = self._num_prompt_alternatives  # the prefix cache may have kept more
        rows = [(id, logprob, alternatives[:count]) for id, logprob, alternatives in scores]
        return msgspec.Raw(msgspec.msgpack.encode(rows))


def as_update(entry: Entry, request_id: int, started_at: float = 0.0) -> Update:
    alternatives = entry.alternatives or repeat(())
    return Update(
        request_id,
        list(map(TokenScore, entry.tokens, entry.logprobs, alternatives)),
        entry.finish_reason,
        PackedScores(entry.prompt_scores) if entry.prompt_scores else (),
        entry.cached,
        entry.beams,
        entry.error,
        started_at,
        entry.drafted,
        entry.accepted,
        entry.vector,
    )
