"""Every axis of the promise, in an order that loads the weights as seldom as it can."""

from collections.abc import Callable, Iterator
from functools import partial, reduce

from lockstep import _native
from lockstep.backends.cpu.backend import CpuBackend
from lockstep.base.options import EngineOptions
from lockstep.loading.fingerprints import with_adapter
from lockstep.tools.verify.model import adapters, hardware, restart, scheduling, speculation
from lockstep.tools.verify.model.subject import Subject
from lockstep.tools.verify.rows import NotApplicableError, Row, Trial, judge

Axis = Callable[[Subject], Trial]


class ModelVerification:
    def __init__(self, name: str, options: EngineOptions) -> None:
        subject = self.subject = Subject(name, options)
        self.facts = {"model": name, "kernels": subject.backend.kernels}
        digests = (adapter.digest for adapter in subject.model.adapters.values())
        fingerprint = reduce(with_adapter, digests, subject.model.fingerprint)
        self.identity = {"fingerprint": fingerprint, "digest": subject.digest}
        if subject.image_cases:  # apart, since a GPU or a GGUF file has only the first
            self.identity["image_digest"] = subject.digest_of(subject.image_cases)
        self.axes = _axes_of(subject)

    def rows(self) -> Iterator[Row]:
        for name, axis in self.axes.items():
            yield judge(name, partial(axis, self.subject))


def _axes_of(subject: Subject) -> dict[str, Axis]:
    threads: Axis = _on_a_gpu
    sets: dict[str, Axis] = {"isa": _on_a_gpu}
    if isinstance(backend := subject.backend, CpuBackend):
        threads = partial(hardware.threads, before=backend.num_threads)
        sets = {
            f"isa {isa}": partial(hardware.instruction_set, isa=isa, before=backend.isa)
            for isa in reversed(_native.available_isas())
            if isa != backend.isa
        }
    if subject.model.embedder:
        of_decoders = {"chunking": scheduling.chunking, "cache hits": scheduling.cache_hits}
        return {
            "batch": scheduling.batch_of_vectors,
            **({} if subject.graph.needs_whole_sequences else of_decoders),
            "threads": threads,
            "ranks": hardware.ranks,
            **(sets or {"isa": _only_scalar}),
        }
    return {
        "batch": scheduling.batch,
        "chunking": scheduling.chunking,
        "scoring": scheduling.scoring,
        "cache hits": scheduling.cache_hits,
        "eviction": scheduling.eviction,
        "preemption": scheduling.preemption,
        **({"adapters": adapters.adapters} if subject.model.adapters else {}),
        **({"images": scheduling.images} if subject.image_cases else {}),
        "prompt lookup": speculation.prompt_lookup,
        "draft model": speculation.draft_model,
        "threads": threads,
        "ranks": hardware.ranks,
        "killed worker": restart.restart,
        **(sets or {"isa": _only_scalar}),
        "device": partial(hardware.device, has_cpus_bits=subject.is_quantized),
    }


def _on_a_gpu(subject: Subject) -> Trial:
    raise NotApplicableError("the model runs on a GPU")


def _only_scalar(subject: Subject) -> Trial:
    raise NotApplicableError("this CPU has only the scalar kernels")
