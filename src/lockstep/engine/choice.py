"""The ordinary job: score the prompt if that is asked for, then generate one answer."""

import hashlib

from lockstep.engine.constraint import Mask
from lockstep.engine.job import Job
from lockstep.engine.memory.checkpoints import Match
from lockstep.engine.memory.manager import MemoryManager
from lockstep.engine.memory.pages import MAX_CACHED_ALTERNATIVES, CachedPage
from lockstep.engine.memory.sequence import TokenSequence
from lockstep.engine.plan import Segment
from lockstep.engine.request import FinishReason, Request, TokenScore, Update

# With each step, what is known of an answer's drafts fades by this, so that bad luck is forgiven.
_DRAFT_MEMORY = 0.95


class Choice(Job):
    __slots__ = (
        "_draft_chances",
        "_follows_draft",
        "_max_length",
        "_num_alternatives",
        "_num_expected",
        "_num_prompt_tokens",
        "_num_right",
        "_num_wanted_scores",
        "_prompt_scores",
        "_sampling",
        "_stop_token_ids",
    )

    def __init__(self, request: Request, memory: MemoryManager) -> None:
        self._sampling = request.sampling if request.max_tokens > 0 else None
        self._stop_token_ids = request.sampling.stop_token_ids
        self._num_prompt_tokens = len(request.prompt)
        self._max_length = len(request.prompt) + request.max_tokens
        self._prompt_scores: list[TokenScore] = []  # entry i scores token i + 1
        self._num_wanted_scores = 0
        if request.num_prompt_alternatives is not None and not request.answered:
            self._num_wanted_scores = len(request.prompt) - 1
        # At least the best one, so that the cached scores also serve those who ask for it.
        self._num_alternatives = max(1, request.num_prompt_alternatives or 0)
        self._draft_chances: list[float] = []  # of this step's drafts, as their drafter saw them
        # Of late: how many drafts were right, and how many the drafter expected to be.
        self._num_right = self._num_expected = 0.0
        self._follows_draft = False
        super().__init__(request, memory)  # last, since it asks whether this is scoring

    @property
    def is_scoring(self) -> bool:
        return len(self._prompt_scores) < self._num_wanted_scores

    def match(self) -> Match:
        """A page without scores is of no use for scoring, since its rows are computed anyway."""
        if not self.is_scoring:
            return super().match()
        num_scored = len(self._scored_pages()) * self.memory.page_size
        return self.memory.match(self.sequences[0], latest=num_scored - 1)

    def wanted_keys(self, match: Match) -> list[bytes]:
        if self.is_scoring and self._num_alternatives > MAX_CACHED_ALTERNATIVES:
            match = super().match()  # no other job will leave scores that are worth waiting for
        return super().wanted_keys(match)

    def _scored_pages(self) -> list[CachedPage]:
        """Returns the cached pages from the start that have their scores, here or in the cache."""
        hits = self.memory.pool.match(self.memory.keys_of(self.sequences[0]))
        count = (len(self._prompt_scores) + 1) // self.memory.page_size
        while count < len(hits) and hits[count].has_scores(self._num_alternatives):
            count += 1
        return hits[:count]

    def start(self, match: Match) -> None:
        super().start(match)
        self._follows_draft = False
        (sequence,) = self.sequences
        self.memory.pin_prefix(sequence, match, self._max_length)
        if self.is_scoring:
            for index, hit in enumerate(hits := self._scored_pages()):
                span = self._scores_of_page(index)
                if span.stop > len(self._prompt_scores):
                    self._prompt_scores[span] = hit.scores
            if hits and len(self._prompt_scores) + 1 == sequence.num_stored and not sequence.spans:
                self._share_start_of_page(sequence, hits[-1].key)
            # A token's score comes from the row before it.
            self.memory.commit(sequence, min(sequence.num_stored, len(self._prompt_scores)))
            self.num_cached_tokens = sequence.num_computed

    def _share_start_of_page(self, sequence: TokenSequence, parent: bytes) -> None:
        start = sequence.num_stored
        token_ids = sequence.tokens[start : start + self.memory.page_size]
        hit, count = self.memory.pool.match_scores(parent, token_ids, self._num_alternatives)
        if hit is not None and self.memory.copy_start_of_page(sequence, hit.key, count):
            self._prompt_scores += hit.scores[:count]

    def segment(self, sequence: TokenSequence, stop: int) -> Segment:
        segment = Segment(
            sequence.tokens, sequence.pages, sequence.num_computed, stop, sequence.num_stored
        )
        segment.sampling = self._sampling if stop == len(sequence.tokens) else None
        segment.follows_draft = self._follows_draft
        segment.is_long, segment.adapter = sequence.is_long, self.request.adapter
        segment.spans = sequence.spans
        if (num_wanted := self._num_wanted_scores) and self.is_scoring:
            segment.scored = range(len(self._prompt_scores) + 1, min(stop, num_wanted) + 1)
            segment.num_score_alternatives = self._num_alternatives
        return segment

    def masks(self, first: int = 0) -> Mask | None:
        """Returns a row for each pick of this step from the `first` on, if there is a grammar."""
        return None

    def can_draft(self, segment: Segment) -> bool:
        """Returns whether the answer is past its prompt, with only its last token to compute."""
        return segment.start == len(segment.tokens) - 1 >= self._num_prompt_tokens

    @property
    def num_tokens_left(self) -> int:
        return self._max_length - len(self.sequences[0].tokens)

    @property
    def luck(self) -> float:
        """Returns how much better than expected this answer's drafts have done."""
        return (self._num_right + 1) / (self._num_expected + 1)

    def add_draft(self, token_id: int, chance: float) -> bool:
        """Makes room for a draft token in this step, if the answer and the spare pages allow."""
        (sequence,) = self.sequences
        length = len(sequence.tokens) + len(self._draft_chances) + 1
        if length >= self._max_length or length > sequence.max_stop:
            return False
        if not self.memory.reserve(sequence, length):
            return False
        self._draft_chances.append(chance)
        return True

    def accept(self, sequence: TokenSequence, results: list[TokenScore]) -> Update | None:
        request, tokens = self.request, sequence.tokens
        is_first = len(tokens) == self._num_prompt_tokens
        picked = results
        if is_first and self._num_wanted_scores:
            num_missing = self._num_wanted_scores - len(self._prompt_scores)
            self._prompt_scores += results[:num_missing]
            picked = results[num_missing:]
            if not sequence.spans:  # the start of a scored page is found by its ids alone
                self._cache_scores(sequence)
        if sequence.num_computed < len(tokens):
            return None

        finish_reason: FinishReason | None = None
        for token in picked:
            tokens.append(token_id := token.token_id)
            if token_id in self._stop_token_ids or (
                request.stop_pairs and (tokens[-2], token_id) in request.stop_pairs
            ):
                finish_reason = "stop"
                picked = picked[: len(tokens) - sequence.num_computed]
                break
        if len(tokens) == self._max_length:
            finish_reason = finish_reason or "length"
        if self._draft_chances or self._num_expected:
            self._review_drafts(sequence, len(picked) - 1)
        if not is_first:
            return Update(request.id, picked, finish_reason)
        return Update(
            request.id,
            picked,
            finish_reason,
            self._prompt_scores,
            self.num_cached_tokens,
            started_at=self.started_at,
        )

    def _review_drafts(self, sequence: TokenSequence, num_right: int) -> None:
        self.memory.commit(sequence, len(sequence.tokens) - 1)
        self.memory.trim(sequence)
        # Those after the first wrong one say nothing.
        expected = sum(self._draft_chances[: num_right + 1])
        self._num_right = _DRAFT_MEMORY * self._num_right + num_right
        self._num_expected = _DRAFT_MEMORY * self._num_expected + expected
        self._follows_draft = 0 < num_right == len(self._draft_chances)
        self._draft_chances = []

    def _scores_of_page(self, index: int) -> slice:
        size = self.memory.page_size
        return slice(max(0, index * size - 1), (index + 1) * size - 1)

    def _cache_scores(self, sequence: TokenSequence) -> None:
        num_scored_pages = (len(self._prompt_scores) + 1) // self.memory.page_size
        keys, pool = self.memory.keys_of(sequence), self.memory.pool
        hits = pool.match(keys[:num_scored_pages])
        rest = sequence.tokens[len(keys) * self.memory.page_size :]
        # No token will be written to the last page, so it is cached although it is not full.
        is_over = sequence.num_pending == 0 and self.request.max_tokens <= 1
        if is_over and rest and keys and len(hits) == len(keys):
            key = hashlib.sha256(keys[-1] + rest.tobytes()).digest()  # as long as any other key
            hits.append(self.memory.publish(sequence, -1, key))
        for index, hit in enumerate(hits):
            if not hit.has_scores(self._num_alternatives):
                parent = keys[index - 1] if index else None
                scores = self._prompt_scores[self._scores_of_page(index)]
                pool.keep_scores(hit, parent, scores, self._num_alternatives)
