"""Finds and loads the drafter that the `speculate` option names."""

import logging

from lockstep import _native
from lockstep.backends.cpu.backend import CpuBackend
from lockstep.backends.cpu.predictor import CpuPredictor
from lockstep.backends.loaded import LoadedBackend
from lockstep.base import machine
from lockstep.base.disk_cache import DiskCache
from lockstep.base.errors import ModelError, OptionError
from lockstep.base.options import EngineOptions
from lockstep.checkpoint.files import ModelFiles, open_model
from lockstep.checkpoint.safetensors_files import read_safetensors
from lockstep.checkpoint.scheme import read_scheme
from lockstep.engine.speculation.draft_model import DraftModel
from lockstep.engine.speculation.lookup import PromptLookup
from lockstep.engine.speculation.mtp import Mtp
from lockstep.engine.speculation.own_copy import Copy, OwnCopy, Run
from lockstep.engine.speculation.policy import Drafter
from lockstep.graph.passes import prepare_drafter
from lockstep.loading.blueprint import loading
from lockstep.loading.model import Model, load
from lockstep.models.assistant import ASSISTANT_TYPES, assistant_graph

_LEAST_BYTES_TO_COPY = 128 << 20  # with fewer, a step waits for other things than its weights
_COPY_BITS = 4.6  # for a weight, with the head's 8 and a round's fixed costs
_PATIENCE = 8  # steps of a long answer, after which it is likely to repay building the copy

_log = logging.getLogger("lockstep")


def load_drafter(model: Model, backend: LoadedBackend, options: EngineOptions) -> Drafter | None:
    if model.embedder:
        return None
    if options.draft_model:
        with loading(name := options.draft_model):
            files = open_model(name, None, DiskCache())
            if _is_assistant(files):
                return _load_assistant(files, backend, options)
        return _load_draft_model(name, model, backend, options)
    if options.speculate == "mtp":
        return _load_mtp(backend, options)
    if options.speculate == "self":
        if not (copy := own_copy(backend)):
            raise OptionError(
                "speculate self needs weights in floats, on the CPU's vector kernels, with no tp"
            )
        return OwnCopy(copy._replace(patience=0))
    # A GPU gains more from computing a step ahead, which it cannot do beside drafts.
    if options.speculate == "off" or (options.device == "cuda" and not options.speculate):
        return None
    if options.speculate == "ngram":
        return PromptLookup()
    if backend.graph.mtp:
        try:
            return _load_mtp(backend, options)
        except ModelError as error:  # no answer needs it
            _log.warning("the MTP layer is not used: %s", error)
    is_large = backend.weight_bytes >= _LEAST_BYTES_TO_COPY
    return OwnCopy(copy) if is_large and (copy := own_copy(backend)) else PromptLookup()


def own_copy(backend: LoadedBackend) -> Copy | None:
    if not isinstance(backend, CpuBackend) or not (copy := backend.copy):
        return None
    share = _COPY_BITS / (32 if backend.weight_format is _native.Format.f32 else 16)
    # The KV cache takes its memory only as it fills.
    needed = share * backend.weight_bytes + backend.cache.num_pages * backend.page_bytes

    def build() -> Run:
        if needed > machine.available_memory():
            raise MemoryError
        return copy.build().run

    patience = _PATIENCE * backend.weight_bytes / backend.step_bytes
    return Copy(build, share, backend.token_bytes / backend.step_bytes, patience)


def _load_mtp(backend: LoadedBackend, options: EngineOptions) -> Drafter:
    if not (isinstance(backend, CpuBackend) and options.may_use_mtp):
        raise OptionError("speculate mtp runs on the CPU, with no tp")
    if not (graph := backend.graph.mtp):
        raise OptionError("speculate mtp needs an MTP layer, and this model's files have none")
    tensors = backend.weights.stored.tensors.view(graph.renames)
    with loading("the MTP layer"):
        return Mtp(CpuPredictor(graph, tensors, options, backend))


def _is_assistant(files: ModelFiles) -> bool:
    config = files.config("config.json") if files.has("config.json") else None
    return config is not None and config.text("model_type") in ASSISTANT_TYPES


def _load_assistant(files: ModelFiles, backend: LoadedBackend, options: EngineOptions) -> Drafter:
    if not isinstance(backend, CpuBackend) or options.tp > 1:
        raise OptionError(f"{files.name} is an assistant, which runs on the CPU, with no tp")
    config = files.config("config.json")
    graph = prepare_drafter(assistant_graph(config, backend.graph))
    tensors = read_safetensors(files, graph.renames, read_scheme(config))
    files.remember()
    return Mtp(CpuPredictor(graph, tensors, options, backend))


def _load_draft_model(
    name: str, model: Model, backend: LoadedBackend, options: EngineOptions
) -> Drafter:
    # No answer depends on the draft model's arithmetic, so it gets the fastest.
    own = EngineOptions(
        device=options.device,
        quantize="q8" if options.device == "cpu" else None,
        max_batch_tokens=options.max_batch_tokens,
        generation_config=False,
        speculate="off",
    )
    small, small_backend = load(name, own, backend, model.modalities)
    size, tokenizer = model.vocab_size, model.tokenizer
    if small.vocab_size != size or small.tokenizer.first_difference(tokenizer, size) is not None:
        raise OptionError(f"{name} cannot draft for this model: their vocabularies differ")
    share = small_backend.weight_bytes / backend.weight_bytes
    return DraftModel(small_backend, small_backend.graph.max_context, round_cost=share)
