"""The axes that a client can reach. Each is compared with whole answers, asked for one by one."""

import contextlib
import itertools
import secrets
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from lockstep.tools.verify.answers import Answer, Pair, count_common_tokens
from lockstep.tools.verify.prose import PROSE
from lockstep.tools.verify.rows import NotApplicableError, Row, Trial, judge
from lockstep.tools.verify.server.client import Client, Question, ServedAnswer, is_refusal
from lockstep.tools.verify.server.wire import ServerError

_MAX_LOAD_ROUNDS = 3


def _words(start: int, count: int) -> str:
    return " ".join(PROSE.split()[start : start + count])


_PROMPTS = [_words(0, 7), _words(44, 19), _words(85, 9), _words(127, 33)]
_GREEDY = [Question(prompt) for prompt in _PROMPTS]
_SAMPLED = [Question(prompt, seed) for seed, prompt in enumerate(_PROMPTS, 1)]
_NEIGHBOURS = [Question(_words(180, 40), max_tokens=8), Question(_words(230, 3), 9, 32)]


class ServerVerification:
    def __init__(self, client: Client) -> None:
        self._client = client
        compared = (
            "tokens and logprobs" if client.has_logprobs else "text alone, for want of logprobs"
        )
        self.facts = {"server": client.route, "model": client.model, "compared": compared}
        # Sampled questions join these once the seed is seen to hold.
        self._alone = {question: client.ask(question) for question in _GREEDY}
        self._streamed: dict[Question, ServedAnswer] = {}

    @property
    def identity(self) -> dict[str, str]:
        found = self._client.fingerprints
        return {"fingerprint": ", ".join(sorted(found))} if found else {}

    def rows(self) -> Iterator[Row]:
        yield judge("repeat", self._repeat)
        yield judge("seed", self._seed)
        yield judge("streaming", self._streaming)
        yield judge("load", self._load)
        yield judge("prompt list", self._prompt_list)
        yield judge("cache hits", self._cache_hits)
        yield judge("scoring", self._scoring)

    def _repeat(self) -> Trial:
        pairs = [(self._alone[question], self._client.ask(question)) for question in _GREEDY]
        return Trial(pairs, "greedy questions were asked again, one by one", True)

    def _seed(self) -> Trial:
        ask = self._client.ask
        if not self._client.takes_seed:
            raise NotApplicableError("the server refuses a seed, so the other axes are greedy")
        alone = {question: ask(question) for question in _SAMPLED}
        pairs = [(answer, ask(question)) for question, answer in alone.items()]
        if all(first.text != second.text for first, second in pairs):
            return Trial(pairs, "the seed seems to be ignored, so the other axes are greedy", True)
        self._alone |= alone
        if any(ask(x._replace(seed=100)).text != answer.text for x, answer in alone.items()):
            return Trial(pairs, "each seed was used twice; another gave another answer", True)
        return Trial(pairs, "another seed gave the same answers, so nothing was drawn", False)

    def _streaming(self) -> Trial:
        with _optional("streams"):
            self._streamed = {question: self._client.stream(question) for question in self._alone}
        pairs = [_in_common(self._alone[x], answer) for x, answer in self._streamed.items()]
        count = sum(len(answer.arrivals) for answer in self._streamed.values())
        evidence = f"{len(pairs)} answers came in {count} chunks{self._caveat_of_streams()}"
        return Trial(pairs, evidence, count > len(pairs))

    def _caveat_of_streams(self) -> str:
        if self._client.has_logprobs and not any(x.tokens for x in self._streamed.values()):
            return "; text alone was compared, since streams have no logprobs"
        return ""

    def _load(self) -> Trial:
        """Asks many at once. Streams show whether they really ran together, or only queued."""
        ask = self._client.stream if self._streamed else self._client.ask
        alone = self._streamed or self._alone
        neighbours = [x for x in _NEIGHBOURS if x.seed is None or self._client.takes_seed]
        questions = [*neighbours, *alone]
        pairs: list[Pair] = []
        for _ in range(_MAX_LOAD_ROUNDS):
            with ThreadPoolExecutor(len(questions)) as pool:
                answers = list(pool.map(ask, questions))
            pairs += zip(alone.values(), answers[len(neighbours) :], strict=True)
            if count := count_overlapping([answer.arrivals for answer in answers]):
                break
        if not self._streamed:
            return Trial(pairs, "without streams, nothing shows that answers ran together", False)
        evidence = f"of {len(questions)} requests at once, {count} streamed beside another"
        return Trial(pairs, evidence + self._caveat_of_streams(), count > 0)

    def _prompt_list(self) -> Trial:
        if self._client.is_chat:
            raise NotApplicableError("a chat takes one prompt")
        with _optional("lists of prompts"):
            answers = self._client.ask_all(_GREEDY)
        pairs = [(self._alone[x], answer) for x, answer in zip(_GREEDY, answers, strict=True)]
        return Trial(pairs, f"{len(pairs)} prompts went in one request", True)

    def _cache_hits(self) -> Trial:
        ask, pairs = self._client.ask, []
        for seed in dict.fromkeys([None, list(self._alone)[-1].seed]):
            # No earlier run has left this prompt in the cache.
            salt, opening = secrets.token_hex(16), f"Entry {secrets.randbelow(10**6)}. "
            question = Question(opening + _words(0, 75), seed)
            cold = ask(question)
            ask(Question(opening + _words(0, 50) + " elsewhere", max_tokens=1), salt=salt)
            pairs.append((cold, ask(question, salt=salt)))
        if any(warm.num_cached_tokens is None for _, warm in pairs):
            return Trial(pairs, "the server does not say whether its cache was hit", False)
        cold_count, warm_count = (
            sum(answer.num_cached_tokens or 0 for answer in answers)
            for answers in zip(*pairs, strict=True)
        )
        evidence = f"{warm_count} prompt tokens came from the cache, against {cold_count}"
        return Trial(pairs, evidence, warm_count > cold_count)

    def _scoring(self) -> Trial:
        """Scores answers as prompts, and compares logprobs as far as they tokenise alike."""
        client, pairs = self._client, []
        if client.is_chat or not client.has_logprobs:
            raise NotApplicableError("it needs completions with logprobs")
        for question in _GREEDY:
            with _optional("echo with logprobs"):
                whole = client.ask(question, echo=True)
            start = len(whole.tokens) - len(self._alone[question].tokens)
            if start <= 0 or not whole.text.lstrip().startswith(question.prompt):
                raise NotApplicableError("the server does not echo a prompt's logprobs")
            scored = client.ask(Question(whole.text, max_tokens=1), echo=True)
            if (stop := count_common_tokens(whole, scored)) > start:
                decoded, read = (
                    Answer(question.prompt, None, "", x.tokens[start:stop]) for x in (whole, scored)
                )
                pairs.append((decoded, read))
        count = sum(len(decoded.tokens) for decoded, _ in pairs)
        return Trial(pairs, f"{count} decoded tokens were scored as part of a prompt", count > 0)


def count_overlapping(streams: Sequence[Sequence[float]]) -> int:
    """Counts the streams whose chunks interleave with another's, beyond a single handover."""
    overlapping: set[int] = set()
    for pair in itertools.combinations(range(len(streams)), 2):
        arrivals = sorted((time, index) for index in pair for time in streams[index])
        if len(list(itertools.groupby(index for _, index in arrivals))) > 4:
            overlapping.update(pair)
    return len(overlapping)


def _in_common(whole: Answer, streamed: Answer) -> Pair:
    """Drops tokens that only one answer has, as some servers stream none, or not the last."""
    counts = len(whole.tokens), len(streamed.tokens)
    if min(counts) == 0 or (whole.text == streamed.text and max(counts) == min(counts) + 1):
        first, second = (replace(x, tokens=x.tokens[: min(counts)]) for x in (whole, streamed))
        return first, second
    return whole, streamed


@contextlib.contextmanager
def _optional(feature: str) -> Iterator[None]:
    try:
        yield
    except ServerError as error:
        if not is_refusal(error):
            raise
        raise NotApplicableError(f"the server has no {feature}: {error}") from None
