"""The axis of LoRA adapters: one prompt under each of them and under none, all at once."""

from dataclasses import replace

from lockstep.tools.verify.model.subject import Subject
from lockstep.tools.verify.rows import Trial


def adapters(subject: Subject) -> Trial:
    """The prompt fills pages, so a cache that mixed the adapters up would show."""
    each = [None, *subject.model.adapters.values()]
    case = subject.cases.refrain_sampled
    requests = [replace(case, id=index, adapter=x) for index, x in enumerate(each)]
    alone = [own.tokens for _, own in subject.rig().one_by_one(requests)]
    mixed = subject.rig(prefix_cache=True).together(requests, stagger=1)
    pairs = [subject.pair(case, x, own.tokens) for x, (_, own) in zip(alone, mixed, strict=True)]
    count = len(set(map(tuple, alone)))
    evidence = f"one prompt got {count} different answers from {len(each)} models in a batch"
    return Trial(pairs, evidence, count > 1)
