"""Steps an engine by hand, so that a test decides what arrives when."""

from collections import Counter, defaultdict


def audit_pages(scheduler):
    """Every page is held by exactly the sequences that list it, or else can be had."""
    pool, layout = scheduler.memory.pool, scheduler.memory.layout
    holders = Counter()
    for job in [*scheduler.running.values(), *scheduler.waiting.jobs.values()]:
        for sequence in job.sequences:
            holders.update(sequence.pinned)
            groups = zip(sequence.pages, sequence.first_held, layout.windows, strict=True)
            for table, first, window in groups:
                holders.update(table[first:])
                assert len(table) - first <= layout.max_held(window)
                # None stays for drafts that were wrong.
                assert len(table) <= layout.table_length(len(sequence.tokens))
    assert {page: pool.num_holders(page) for page in holders} == holders
    assert pool.num_available == pool.num_pages - len(holders)


def drive(engine, arrivals, cancellations=()):
    """Takes (step, request) and (step, request id) pairs. Returns each request's updates."""
    updates = defaultdict(list)
    last_arrival = max(step for step, _ in arrivals)
    for step in range(100_000):
        for when, request in arrivals:
            if when == step:
                engine.scheduler.add(request)
        for when, request_id in cancellations:
            if when == step:
                engine.scheduler.remove(request_id)
        if engine.has_work:
            for update in engine.step():
                updates[update.request_id].append(update)
        elif step >= last_arrival:
            return updates
        audit_pages(engine.scheduler)
    raise AssertionError("the engine makes no progress")


def outcome(request, updates):
    """All that the promise covers of one request's updates."""
    assert [update.is_final for update in updates] == [False] * (len(updates) - 1) + [True]
    count = request.num_prompt_alternatives
    return {
        "prompt": [
            (score.token_id, score.logprob, score.alternatives[:count])
            for update in updates
            for score in update.prompt_scores
        ],
        "tokens": [token for update in updates for token in update.tokens],
        "hypotheses": list(updates[-1].hypotheses),
        "end": (updates[-1].finish_reason, updates[-1].error),
    }
