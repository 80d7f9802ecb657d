"""The axes for which the model is loaded again: threads, ranks, instruction sets and devices."""

from collections.abc import Sequence
from dataclasses import replace

from lockstep.backends.cpu.backend import CpuBackend
from lockstep.base import machine
from lockstep.base.errors import ModelError
from lockstep.engine.request import Request
from lockstep.graph.work import Work
from lockstep.tools.verify.model.subject import Subject
from lockstep.tools.verify.rows import NotApplicableError, Trial

# For each thread. The scalar reference takes about 8 s for them on a 2.8 GHz Xeon.
_SCALAR_MULTIPLIES = 2e9


def threads(subject: Subject, before: int) -> Trial:
    step = subject.options.tp  # one for each rank
    backend = subject.reload(threads=before - step if before >= 2 * step else before + step)
    assert isinstance(backend, CpuBackend)
    evidence = f"{backend.num_threads} in place of {before}"
    return _trial(subject, subject.cases, evidence, backend.num_threads != before)


def ranks(subject: Subject) -> Trial:
    before = subject.options.tp
    size = 2 if before == 1 else 1
    subject.reload(tp=size)  # it returns only once every rank holds its share
    return _trial(subject, subject.cases, f"--tp {size} in place of {before}", True)


def device(subject: Subject, has_cpus_bits: bool) -> Trial:
    before = subject.options.device
    if not has_cpus_bits:
        raise NotApplicableError("only quantised weights have the same bits on a CPU and a GPU")
    if before == "cpu" and not machine.has_usable_gpus(1):
        raise NotApplicableError("this machine has no usable GPU")
    other = "cpu" if before == "cuda" else "cuda"
    try:
        subject.reload(device=other, tp=1, isa=None)
    except ModelError as error:  # it does not fit that device
        raise NotApplicableError(str(error)) from None
    return _trial(subject, subject.cases, f"{other} in place of {before}", True)


def instruction_set(subject: Subject, isa: str, before: str) -> Trial:
    backend = subject.reload(isa=isa)
    assert isinstance(backend, CpuBackend)
    if backend.isa != isa:
        return Trial([], "these kernels failed their check at load, and are not used", False)
    requests: Sequence[Request] = subject.cases
    if isa == "scalar":
        work = Work.of(subject.graph)
        budget = _SCALAR_MULTIPLIES * backend.num_threads / (work.per_token + work.per_reading)
        requests = _within(requests, int(budget))
    return _trial(subject, requests, f"in place of {before}", True)


def _within(cases: Sequence[Request], num_tokens: int) -> list[Request]:
    """The cases that so many tokens pay for. The first two are always run, if only in part."""
    chosen = list(cases[:2])
    share = (num_tokens - sum(len(case.prompt) for case in chosen)) // 2
    chosen = [replace(case, max_tokens=max(2, min(share, case.max_tokens))) for case in chosen]
    for case in cases[2:]:
        if sum(len(x.prompt) + x.max_tokens for x in [*chosen, case]) <= num_tokens:
            chosen.append(case)
    return chosen


def _trial(subject: Subject, requests: Sequence[Request], evidence: str, is_new: bool) -> Trial:
    backend, tower = subject.backend, subject.graph.tower
    if tower and isinstance(backend, CpuBackend):
        patches = sum(x.stop - x.start for case in subject.image_cases for x in case.tiles)
        multiplies = patches * tower.merge**2 * sum(x.num_weights for x in tower.graph.matrices)
        if backend.isa != "scalar" or multiplies <= _SCALAR_MULTIPLIES:
            requests, evidence = [*requests, *subject.image_cases], f"{evidence}, with an image"
    return Trial(subject.pairs(subject.rig().together(requests)), evidence, is_new)
