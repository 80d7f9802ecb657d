"""The scheduler on a back end that has no model, and checks what each page holds."""

import random
import zlib

import pytest

from lockstep.engine.budget import SLOW_MODEL_STRETCH, TARGET_STEP_SECONDS
from lockstep.engine.engine import Engine
from lockstep.engine.limits import EXTRA_PLACES, MAX_RUNNING
from lockstep.engine.memory.layout import CacheLayout
from lockstep.engine.memory.states import MAX_UNCOMMITTED
from lockstep.engine.plan import Costs
from lockstep.engine.request import BeamSettings, Request, Sampling, TokenScore
from lockstep.engine.speculation.draft_model import DraftModel
from lockstep.engine.speculation.lookup import PromptLookup
from support import effort
from support.drive import drive, outcome

PAGE = 4


class PageChecker:
    """A slot holds a hash of the tokens up to it, and every result is a function of such a hash."""

    seconds_to_read_weights = 0.02
    costs = Costs(per_key=0.0002, per_result=0.15)

    def __init__(self, num_pages, short_context=0, windows=(None,), num_states=0):
        self.cache = CacheLayout(PAGE, num_pages, windows, 1, num_states, short_context)
        self.states = [None] * num_states  # the hash of the committed tokens, and those after them
        self.slots = [[None] * PAGE for _ in range(num_pages)]
        self.plans = []
        self.seconds = 0.0

    def run(self, plan):
        self.plans.append([(s.start, s.stop) for s in plan.segments])
        for source, target in plan.page_copies:
            self.slots[target] = self.slots[source].copy()
        hashes = [self._hashes(segment) for segment in plan.segments]
        for source, target in plan.state_copies:
            self.states[target] = self.states[source]
        if self.states:
            self._check_states(plan.segments, hashes)
        written = [
            (table[position // PAGE], position % PAGE, (group, own[position]))
            for segment, own in zip(plan.segments, hashes, strict=True)
            for group, table in enumerate(segment.pages)
            for position in range(max(segment.start, segment.num_stored), segment.stop)
        ]
        assert len({(page, slot) for page, slot, _ in written}) == len(written)
        for page, slot, value in written:
            self.slots[page][slot] = value

        results = []
        self.seconds += self.seconds_to_read_weights
        for segment, own in zip(plan.segments, hashes, strict=True):
            for group, window in enumerate(self.cache.windows):
                # One row further back than the model looks, as a draft model may.
                first = segment.start - window if window else 0
                first += 1 if segment.start < segment.num_stored else 0
                for p in range(max(0, first) if window else 0, segment.stop):
                    assert self.slots[segment.pages[group][p // PAGE]][p % PAGE] == (group, own[p])
            first_pick = segment.stop - segment.num_drafts
            picks = range(first_pick, segment.stop + 1) if segment.sampling else []
            for position in (*segment.scored, *picks):
                assert segment.is_long == (0 < self.cache.short_context < position)
            for position in segment.scored:
                assert segment.start < position <= segment.stop
                best = _alternatives(own[position - 1], segment.num_score_alternatives)
                token_id = segment.tokens[position]
                results.append(TokenScore(token_id, -own[position - 1] - token_id, best))
            for known in own[-1 - segment.num_drafts :] if (sampling := segment.sampling) else []:
                state = known + sampling.seed
                best = _alternatives(state, sampling.num_alternatives)
                results.append(TokenScore(state % 11, -state, best))
            self.seconds += sum(0.003 + 0.000001 * p for p in range(segment.start, segment.stop))
        return results

    def _check_states(self, segments, hashes):
        uses = [segment.state for segment in segments]
        slots = [slot for use in uses for _, slot in [*use.snapshots, (None, use.slot)]]
        assert len(set(slots)) == len(slots)
        for segment, use, own in zip(segments, uses, hashes, strict=True):
            assert use.position <= segment.start <= use.position + MAX_UNCOMMITTED
            assert use.commit <= segment.stop <= use.commit + MAX_UNCOMMITTED
            if use.position:
                count = segment.start + 1 - use.position
                assert self.states[use.slot][:count] == own[use.position - 1 : segment.start]
            for position, slot in use.snapshots:
                assert use.position < position <= use.commit
                self.states[slot] = [own[position - 1]]
            self.states[use.slot] = own[use.commit - 1 :]

    @staticmethod
    def _hashes(segment):
        hashes = [1000 if segment.is_long else 0]
        for token in segment.tokens[: segment.stop]:
            hashes.append(zlib.crc32(token.to_bytes(4, "little"), hashes[-1] + 1))
        return hashes[1:]

    @property
    def num_rows(self):
        return sum(stop - start for plan in self.plans for start, stop in plan)


class Sloppy(PageChecker):
    """A draft model that needs no pages, and is wrong about every third token."""

    def run(self, plan):
        states = [self._hashes(s)[-1] + s.sampling.seed for s in plan.segments if s.sampling]
        return [TokenScore((state + (state % 3 == 0)) % 11, 0.0) for state in states]


def _alternatives(state, count):
    return tuple(((state + rank) % 11, -rank - state % 97 / 97) for rank in range(count))


def random_request(rng, id):
    prompt = [1] * rng.choice([0, 3, 4, 8, 13]) + rng.choices([1, 2], k=rng.randint(1, 9))
    sampling = Sampling(seed=rng.randrange(2), stop_token_ids=rng.choice([(), (3,)]))
    if rng.random() < 0.3:
        return Request(id, prompt, rng.randint(1, 10), sampling, beams=BeamSettings(3, 1.0))
    max_tokens, num_alternatives = rng.randint(0, 30), rng.choice([None, 0, 1, 3])
    return Request(id, prompt, max_tokens, sampling, num_alternatives, turn_end_ids=(2,))


def plain(id, prompt, max_tokens, num_prompt_alternatives=None):
    return Request(id, prompt, max_tokens, Sampling(), num_prompt_alternatives)


@pytest.mark.parametrize(
    ("seed", "short_context", "memory"),
    effort.crossed(
        [*((seed, 0) for seed in range(30)), *enumerate(range(1, 31))],
        [((None,), 0), ((5,), 0), ((None, 8, 8), 0), ((9, 1), 0), ((None,), 3), ((None, 8), 12)],
        period=3,
    ),
    ids=str,
)
def test_random_arrivals_cancellations_and_preemptions(seed, short_context, memory):
    windows, num_states = memory
    rng = random.Random(seed)
    arrivals = [(rng.randrange(150), random_request(rng, id)) for id in range(60)]
    cancellations = [(step + rng.randrange(30), r.id) for step, r in rng.sample(arrivals, 12)]
    chunk = rng.choice([1, 2, 5, 16, 100])
    layout = CacheLayout(PAGE, 0, windows, chunk)
    least = max(layout.count_pages(22 + 30), layout.count_beam_pages(22, 10, 3))
    backend = PageChecker(least + rng.choice([0, 1, 2, 8, 43]), short_context, windows, num_states)
    drafter = rng.choice([None, PromptLookup(), DraftModel(Sloppy(0), 100, 0.05)])
    engine = Engine(backend, chunk, seed % 5 > 0, drafter)
    updates = drive(engine, arrivals, cancellations)

    assert engine.scheduler.memory.pool.num_available == backend.cache.num_pages
    assert not num_states or engine.scheduler.memory.states.pool.num_available == num_states
    cancelled_at = {id: step for step, id in cancellations}
    for arrival, request in arrivals:
        plainest = Engine(PageChecker(20, short_context), 100, prefix_cache=False)
        expected = drive(plainest, [(0, request)])[request.id]
        assert expected[-1].error is None
        actual = updates[request.id]
        if request.id in cancelled_at:
            ours, whole = ([t for u in updates for t in u.tokens] for updates in (actual, expected))
            assert ours == whole[: len(ours)]
            assert len(actual) <= cancelled_at[request.id] - arrival
        else:
            assert outcome(request, actual) == outcome(request, expected)


@pytest.mark.parametrize("alternatives", [None, 1])
def test_requests_that_arrive_together_compute_their_prefix_once(alternatives):
    backend = PageChecker(100)
    arrivals = [(0, plain(id, [*range(40), 100 + id, 7], 1, alternatives)) for id in range(10)]
    drive(Engine(backend, 16, prefix_cache=True), arrivals)
    # Scoring repeats the prefix's last row, which scores the first token after it.
    assert backend.num_rows == 42 + 9 * (2 if alternatives is None else 3)


def test_choices_that_outgrow_the_short_factors_compute_their_prompt_once_more():
    backend = PageChecker(100, short_context=42)
    drive(Engine(backend, 100, True), [(0, plain(id, [*range(41)], 4)) for id in range(5)])
    assert backend.num_rows == 2 * 40 + 5 * (2 + 4)


def test_a_scoring_hit_needs_stored_scores_with_enough_alternatives():
    engine = Engine(PageChecker(100), 100, prefix_cache=True)
    cached = []
    for id, alternatives in enumerate([None, 0, 1, 3, 2, None]):
        updates = drive(engine, [(0, plain(id, [*range(18)], 1, alternatives))])
        cached.append(updates[id][0].num_cached_tokens)
    assert cached == [0, 0, 17, 0, 17, 16]


@pytest.mark.parametrize(("alternatives", "expected"), [(1, [0, 8, 9, 10]), (None, [0, 8, 8, 8])])
def test_only_scored_prompts_share_the_start_of_a_page(alternatives, expected):
    endings = [[20, 21], [30, 31, 32, 33], [30, 40], [30, 31, 41]]
    engine = Engine(PageChecker(100), 100, prefix_cache=True)
    cached = []
    for id, ending in enumerate(endings):
        (update,) = drive(engine, [(0, plain(id, [*range(9), *ending], 1, alternatives))])[id]
        cached.append(update.num_cached_tokens)
    assert cached == expected


def test_the_oldest_prefix_is_evicted_first_and_from_its_end():
    engine = Engine(PageChecker(8), 100, prefix_cache=True)
    prompts = [[1] * 13, [2] * 13, [3] * 9, [2] * 13, [1] * 13]
    updates = [drive(engine, [(0, plain(id, ids, 1))])[id] for id, ids in enumerate(prompts)]
    assert [update.num_cached_tokens for (update,) in updates] == [0, 0, 0, 12, 8]


def test_a_window_needs_no_more_pages_however_long_the_sequence_is():
    backend = PageChecker(250 + 2 * (2 + 4 + 1), windows=(None, 8, 8))
    engine = Engine(backend, 16, prefix_cache=True)
    assert engine.scheduler.memory.layout.max_tokens == 1000
    assert drive(engine, [(0, plain(0, [*range(900)], 100))])[0][-1].finish_reason == "length"
    assert backend.num_rows == 999


@pytest.mark.parametrize("windows", [(None, 8), (8,)], ids=str)
def test_a_prefix_is_found_after_its_window_has_moved_on(windows):
    engine = Engine(PageChecker(200, windows=windows), 16, prefix_cache=True)
    prompts = [[*range(100)], [*range(41), 7], [*range(100), 7, 7]]
    updates = [drive(engine, [(0, plain(id, ids, 1))])[id] for id, ids in enumerate(prompts)]
    assert [update.num_cached_tokens for (update,) in updates] == [0, 40, 100]


def test_a_prefix_whose_window_was_evicted_is_computed_again_but_the_end_is_kept():
    engine = Engine(PageChecker(25 + 9, windows=(None, 8)), 16, prefix_cache=True)
    prompts = [[*range(100)], [*range(100), 7], [*range(41), 7]]
    updates = [drive(engine, [(0, plain(id, ids, 1))])[id] for id, ids in enumerate(prompts)]
    assert [update.num_cached_tokens for (update,) in updates] == [0, 100, 8]


@pytest.mark.parametrize(
    ("windows", "num_states"), [((None, 8, 8), 0), ((104,), 0), ((None,), 4)], ids=str
)
def test_a_shared_prefix_stays_in_a_busy_cache(windows, num_states):
    backend = PageChecker(90, windows=windows, num_states=num_states)
    prompts = [[*range(100), *[200 + id] * 100] for id in range(20)]
    drive(Engine(backend, 16, True), [(0, plain(id, ids, 5)) for id, ids in enumerate(prompts)])
    # The second prompt is the first to show where they part.
    assert backend.num_rows <= 2 * 100 + 20 * 104


@pytest.mark.parametrize(("windows", "num_states"), [((None, 8, 8), 0), ((None,), 8)], ids=str)
def test_a_second_question_goes_on_from_the_end_of_the_system_prompt(windows, num_states):
    engine = Engine(PageChecker(90, windows=windows, num_states=num_states), 16, True)
    for id in range(2):
        prompt = [*range(20, 119), 12, *[200 + id] * 100]
        updates = drive(engine, [(0, Request(id, prompt, 1, Sampling(), turn_end_ids=(12,)))])
    assert updates[1][0].num_cached_tokens == 100


@pytest.mark.parametrize("num_states", [4, 16])
@pytest.mark.parametrize("num_own", [0, 20])
@pytest.mark.parametrize("num_before", [0, 20])
def test_a_shared_prefix_stays_while_answers_want_every_slot(num_states, num_own, num_before):
    backend = PageChecker(2000, num_states=num_states)
    others = [(0, plain(100 + id, [700 + id], 10 + id)) for id in range(num_before)]
    sharing = [(3, plain(id, [*range(400), *[500 + id] * num_own], 20 + id)) for id in range(40)]
    drive(Engine(backend, 512, True), others + sharing)
    assert sum(start == 0 and stop > 1 for plan in backend.plans for start, stop in plan) <= 3


def test_prefixes_that_nobody_shares_leave_most_slots_to_answers():
    backend = PageChecker(2000, num_states=16)
    engine = Engine(backend, 512, True)
    for max_tokens in (1, 50):
        drive(engine, [(0, plain(id, [id] * 40, max_tokens)) for id in range(40)])
        widest, backend.plans = max(map(len, backend.plans[2:])), []
    assert widest >= 12


@pytest.mark.parametrize("num_states", [3, 4])
def test_a_chat_that_drops_its_answers_needs_few_slots(num_states):
    engine, prompt = Engine(PageChecker(200, num_states=num_states), 16, True), []
    for id in range(6):
        num_old, prompt = len(prompt), prompt + [20 + id] * 40
        updates = drive(engine, [(0, plain(id, prompt, 50))])
        assert updates[id][0].num_cached_tokens == max(0, num_old - 8)


@pytest.mark.parametrize("length", range(100, 100 + PAGE))
def test_the_choices_of_a_scored_question_compute_it_once_with_states(length):
    backend = PageChecker(200, num_states=8)
    choices = [(0, plain(id, [*range(length), *[200 + id] * 7], 0, 1)) for id in range(4)]
    drive(Engine(backend, 512, True), choices)
    assert backend.num_rows < length + 4 * (7 + 3 * PAGE)


def test_a_long_answer_keeps_only_its_latest_snapshot():
    engine = Engine(PageChecker(200, num_states=6), 16, True)
    drive(engine, [(0, plain(0, [9] * 50, 1))])
    answer = drive(engine, [(0, plain(1, [*range(20)], 300))])[1]
    turn = [*range(20), *(update.tokens[0].token_id for update in answer), 7]
    for id, (prompt, least) in enumerate([(turn, 320 - 2 * PAGE), ([9] * 50, 40)], 2):
        assert drive(engine, [(0, plain(id, prompt, 1))])[id][0].num_cached_tokens >= least


def test_a_scored_prompts_last_page_is_not_taken_for_another_groups():
    engine = Engine(PageChecker(200, windows=(None, *[8] * 6)), 16, prefix_cache=True)
    for id, prompt in enumerate([[1, 2, 3, 4, 0], [1, 2, 3, 4, 0, 5, 6]]):
        (update,) = drive(engine, [(0, plain(id, prompt, 0, 1))])[id]
        assert update.error is None
    assert update.num_cached_tokens == 4


def test_beams_share_their_prompts_pages():
    backend = PageChecker(10 + 4 * 2)
    request = Request(0, [*range(41)], 7, Sampling(), beams=BeamSettings(4, 1.0))
    (update,) = drive(Engine(backend, 100, prefix_cache=False), [(0, request)])[0]
    assert len(update.hypotheses) == 4
    assert backend.num_rows == 41 + 4 * 6


def test_no_more_than_the_limit_run_at_once():
    backend = PageChecker(2000)
    drive(Engine(backend, 512, True), [(0, plain(id, [id], 2)) for id in range(MAX_RUNNING + 5)])
    assert [len(plan) for plan in backend.plans] == [MAX_RUNNING, MAX_RUNNING, 5, 5]


def test_one_call_fills_a_batch_and_newcomers_come_on_top_up_to_a_limit():
    engine = Engine(PageChecker(20_000), 512, True)
    engine.scheduler.add(*(plain(id, [id], 50) for id in range(1000, 1600)))
    assert len(engine.step()) == MAX_RUNNING
    for id in range(100):
        engine.scheduler.add(plain(id, [id], 50))
    assert [len(engine.step()) for _ in range(20)][-1] == MAX_RUNNING + EXTRA_PLACES - 1


@pytest.mark.parametrize("beams", [None, BeamSettings(8, 1.0)])
def test_large_calls_leave_room_for_a_newcomer_and_share_the_rest(beams):
    engine = Engine(PageChecker(20_000), 512, True)
    for first in (1000, 2000):
        ids = range(first, first + 600)
        engine.scheduler.add(*(Request(id, [id], 50, Sampling(), beams=beams) for id in ids))
    for _ in range(3):
        engine.step()
    calls = [job.call_id for job in engine.scheduler.running.values()]
    assert calls.count(1000) == calls.count(2000) > 10
    engine.scheduler.add(plain(0, [1, 2], 1))
    assert 0 in [update.request_id for update in engine.step()]


def test_calls_of_jobs_that_end_in_one_step_take_turns_too():
    engine = Engine(PageChecker(2000), 64, True)
    for first in (1000, 2000):
        engine.scheduler.add(*(plain(id, [id] * 64, 1) for id in range(first, first + 100)))
    engine.step()
    engine.scheduler.add(plain(0, [1, 2, 3], 1))
    assert 0 in [update.request_id for _ in range(4) for update in engine.step()]


def step_times_beside_a_long_prompt(monkeypatch, seconds_to_read_weights):
    """On the back end's own clock."""
    backend = PageChecker(1000)
    monkeypatch.setattr("time.perf_counter", lambda: backend.seconds)
    backend.seconds_to_read_weights = seconds_to_read_weights
    engine = Engine(backend, 512, prefix_cache=True)
    engine.scheduler.add(plain(0, [1], 1000))
    engine.step()
    engine.scheduler.add(plain(1, [2] * 1500, 1))
    times = []
    while 1 in engine.scheduler.waiting.jobs or 1 in engine.scheduler.running:
        before = backend.seconds
        assert 0 in [update.request_id for update in engine.step()]
        times.append(backend.seconds - before)
    return times


def test_a_long_prompt_fills_the_time_that_streams_allow_and_no_more(monkeypatch):
    times = step_times_beside_a_long_prompt(monkeypatch, 0.02)
    assert max(times) < 1.05 * TARGET_STEP_SECONDS
    assert min(times[3:-1]) > 0.9 * TARGET_STEP_SECONDS


def test_a_model_that_is_slower_than_the_target_still_reads_prompts_in_large_steps(monkeypatch):
    times = step_times_beside_a_long_prompt(monkeypatch, 0.5)
    assert max(times) < 1.05 * SLOW_MODEL_STRETCH * 0.5
    assert len(times) < 1500 / 40


def test_a_short_prompt_does_not_wait_for_a_long_one():
    backend = PageChecker(1000)
    drive(Engine(backend, 100, True), [(0, plain(0, [2] * 1000, 1)), (1, plain(1, [3] * 30, 1))])
    assert backend.plans[:3] == [[(0, 100)], [(0, 30), (100, 170)], [(170, 270)]]


def test_no_one_waits_for_scores_that_the_cache_would_not_keep():
    backend = PageChecker(1000)
    drive(Engine(backend, 512, True), [(0, plain(id, [*range(5), id], 1, 21)) for id in range(50)])
    assert [len(plan) for plan in backend.plans] == [1, 49]


def test_with_no_stream_a_prompt_takes_whole_steps():
    backend = PageChecker(1000)
    drive(Engine(backend, 512, prefix_cache=True), [(0, plain(0, [2] * 1200, 1))])
    assert backend.plans == [[(0, 512)], [(512, 1024)], [(1024, 1200)]]


def test_a_failed_step_ends_its_own_requests_and_the_engine_goes_on():
    backend = PageChecker(20)
    engine = Engine(backend, 8, prefix_cache=True)

    def fail_once(plan):
        del backend.run
        raise MemoryError("no room")

    backend.run = fail_once
    updates = drive(engine, [(0, plain(id, [1] * 9, 3)) for id in range(2)])
    assert [u.error for u in updates[0]] == ["a step of the engine failed: no room"]
    assert [u.finish_reason for u in updates[1]] == [None, None, "length"]
