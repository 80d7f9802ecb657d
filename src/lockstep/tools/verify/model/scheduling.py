"""The axes that are the scheduler's doing: batches, chunks and the cache."""

from dataclasses import replace

from lockstep.engine.request import Request, Sampling
from lockstep.tools.verify.model.cases import NUM_ALTERNATIVES
from lockstep.tools.verify.model.rig import Results, Rig
from lockstep.tools.verify.model.subject import Subject
from lockstep.tools.verify.rows import Trial

_CHUNK_TOKENS = 13  # out of step with pages, tiles and splits


def batch(subject: Subject) -> Trial:
    rig, cases, neighbours = subject.rig(), subject.cases[::-1], subject.neighbours
    arrivals = [*neighbours[:2], *cases[1:4], *neighbours[2:], *cases[4:], cases[0]]
    results = rig.together(arrivals, stagger=1)
    most = max(step.num_sequences for step in rig.steps)
    num_mixed = sum(0 < step.num_decoding < step.num_sequences for step in rig.steps)
    evidence = f"sequences in a step: up to {most}; steps with prompts and answers: {num_mixed}"
    return Trial(subject.pairs(results), evidence, num_mixed > 0)


def batch_of_vectors(subject: Subject) -> Trial:
    rig = subject.rig()
    results = rig.together([*subject.neighbours[:2], *subject.cases[::-1], *subject.neighbours[2:]])
    most = max(step.num_sequences for step in rig.steps)
    return Trial(subject.pairs(results), f"texts in a step: up to {most}", most > 1)


def chunking(subject: Subject) -> Trial:
    size = max(1, min(_CHUNK_TOKENS, subject.options.max_batch_tokens - 1))
    rig = Rig(subject.backend, size)
    results = rig.together(subject.cases)
    cuts = {cut for step in rig.steps for cut in step.cuts} - subject.cuts_alone
    evidence = f"steps of {size} cut prompts at {len(cuts)} new positions"
    return Trial(subject.pairs(results), evidence, bool(cuts))


def scoring(subject: Subject) -> Trial:
    requests = []
    for case in subject.cases:
        whole = [*case.prompt, *(token.token_id for token in subject.alone[case.id])]
        requests.append(
            Request(case.id, whole, 0, Sampling(), NUM_ALTERNATIVES, adapter=case.adapter)
        )
    pairs = [
        subject.pair(case, subject.alone[case.id], outcome.prompt_scores[len(case.prompt) - 1 :])
        for case, (_, outcome) in zip(subject.cases, subject.rig().together(requests), strict=True)
    ]
    count = sum(len(scored.tokens) for _, scored in pairs)
    return Trial(pairs, f"{count} decoded tokens were scored as part of a prompt", count > 0)


def cache_hits(subject: Subject) -> Trial:
    rig = subject.rig(prefix_cache=True)
    cases = [case for case in subject.cases if len(case.prompt) > subject.backend.cache.page_size]
    # Each leaves the start of its prompt, or the whole of it.
    starts = [replace(case, prompt=case.prompt[:-10]) for case in cases[::2]] + cases[1::2]
    rig.together([replace(start, max_tokens=0) for start in starts])
    results = rig.together(cases)
    counts = [outcome.num_cached_tokens for _, outcome in results]
    evidence = f"{sum(counts)} tokens of {sum(map(bool, counts))} prompts came from the cache"
    return Trial(subject.pairs(results), evidence, any(counts))


def images(subject: Subject) -> Trial:
    """Another image fills the cache first, under the very same ids."""
    rig, cases = Rig(subject.backend, _CHUNK_TOKENS, prefix_cache=True), subject.cases
    results = rig.together([*subject.image_neighbours, cases.short_sampled])
    results += rig.together([cases.greedy, *subject.image_cases, cases.sampled], stagger=1)
    results += rig.together(subject.image_cases)
    count = results[-1][1].num_cached_tokens
    evidence = f"in steps of {_CHUNK_TOKENS}, after another image, and with {count} cached tokens"
    return Trial(subject.pairs(results), evidence, count > 0)


def eviction(subject: Subject) -> Trial:
    """Two pairs take turns in a cache that is too small for both."""
    cases, backend = subject.cases, subject.backend
    first, second = [cases.greedy, cases.refrain_sampled], [cases.sampled, cases.refrain_greedy]
    size = sum(backend.cache.count_pages(len(x.prompt) + x.max_tokens) for x in second)
    size += backend.cache.count_pages(1)
    rig = subject.rig(prefix_cache=True, num_pages=size)
    rig.together([replace(case, max_tokens=1) for case in first])
    num_before = sum(map(rig.count_cached_pages, first))
    results = rig.together(second)
    num_evicted = num_before - sum(map(rig.count_cached_pages, first))
    results += rig.together(first)
    evidence = f"{num_evicted} of {num_before} cached pages were evicted, then needed again"
    return Trial(subject.pairs(results), evidence, num_evicted > 0)


def preemption(subject: Subject) -> Trial:
    """Two answers start with one spare page between them, and both need more."""
    cases, backend = subject.cases, subject.backend
    results: Results = []
    for pair in [cases.greedy, cases.refrain_sampled], [cases.sampled, cases.refrain_greedy]:
        size = sum(backend.cache.count_pages(len(case.prompt)) for case in pair)
        size += backend.cache.count_pages(1)
        results += subject.rig(prefix_cache=True, num_pages=size).together(pair)
    count = sum(outcome.was_interrupted for _, outcome in results)
    evidence = f"{count} answers gave up their pages midway, and were resumed"
    return Trial(subject.pairs(results), evidence, count > 0)
