"""Steps computed ahead, under the real scheduler, with tokens in place of keys and values."""

import random

import pytest

from lockstep import SamplingParams
from lockstep.api.requests import RequestBuilder
from lockstep.backends.cuda.batch import PAGE_SIZE
from lockstep.backends.cuda.foresight import Foresight
from lockstep.base.options import EngineOptions
from lockstep.engine.engine import Engine
from lockstep.engine.speculation.lookup import PromptLookup
from lockstep.loading.model import load
from support import tiny
from support.drive import drive


class Shadow:
    """The CPU gives the results. This keeps the pages as the GPU would, and checks each read."""

    def __init__(self, backend):
        self._backend, self.costs = backend, backend.costs
        count = len(backend.cache.windows)
        self.cache = backend.cache._replace(num_pages=11 + 3 * count)
        spare = range(self.cache.num_pages, self.cache.num_pages + 8 * count)
        self._foresight = Foresight(spare, count, tiny.CONTEXT)
        self._pages = [[None] * PAGE_SIZE for _ in range(spare.stop)]
        self._ahead = []  # what each row saw
        self.num_foreseen = self.num_partly_foreseen = self.num_spare_copies = 0

    def run(self, plan):
        rows, copies = self._foresight.match(plan)
        for source, target in copies:
            self._pages[target] = self._pages[source].copy()
        seen, others = [self._ahead[row] for row in rows], plan.segments[len(rows) :]
        self.num_foreseen += not others
        self.num_partly_foreseen += bool(rows and others)
        self.num_spare_copies += len(copies) - len(plan.page_copies)
        for s in others:
            for position in range(max(s.start, s.num_stored), s.stop):
                self._store(s.pages, position, s.tokens[position])
        seen += [self._read(s.pages, s.stop) for s in others]
        for s, by_group in zip(plan.segments, seen, strict=True):
            for group, window in enumerate(self.cache.windows):
                first = max(0, s.start + 1 - window) if window else 0
                assert by_group[group][first:] == [(group, x) for x in s.tokens[first : s.stop]]
        results, runs = self._backend.run(plan), self._foresight.predict(plan.segments)
        for run, pick in zip(runs, results, strict=False):
            self._store(run.pages, run.start, pick.token_id)
        self._ahead = [self._read(run.pages, run.start + 1) for run in runs]
        self._foresight.note(results)
        return results

    def _store(self, pages, position, token_id):
        for group, table in enumerate(pages):
            self._pages[table[position // PAGE_SIZE]][position % PAGE_SIZE] = group, token_id

    def _read(self, pages, count):
        return [[x for page in table for x in self._pages[page]][:count] for table in pages]


@pytest.mark.parametrize("variant", ["llama", "gemma3"])
@pytest.mark.parametrize("drafter", [None, PromptLookup()])
def test_whatever_the_scheduler_does_every_row_sees_its_own_tokens(small_model, drafter, variant):
    model, backend = load(small_model(variant), EngineOptions(threads=1))
    builder, shadow, num_preemptions = RequestBuilder(model), Shadow(backend), 0
    for seed in range(15):
        draw, arrivals = random.Random(seed), []
        for _ in range(8):
            prompt = tiny.token_ids(draw.randrange(2), 70)[: draw.choice([1, 15, 16, 17, 32, 70])]
            params = SamplingParams(
                max_tokens=draw.choice([1, 2, 20, 50]),
                n=draw.choice([1, 3]),
                temperature=draw.choice([0, 1]),
                prompt_logprobs=draw.choice([None, 1]),
                seed=seed,
            )
            requests = builder.choices(prompt, params)
            if draw.random() < 0.2:
                requests = [builder.beam_search(prompt, 2, 1.0, SamplingParams(max_tokens=20))]
            arrivals += [(draw.randrange(60), request) for request in requests]
        engine = Engine(shadow, draw.choice([5, 64]), True, drafter)
        updates = drive(engine, arrivals, [(draw.randrange(60), arrivals[0][1].id)])
        assert not [update.error for own in updates.values() for update in own if update.error]
        num_preemptions += engine.scheduler.num_preemptions
    counts = shadow.num_foreseen, shadow.num_partly_foreseen, shadow.num_spare_copies
    assert min(num_preemptions, *counts) > 0
