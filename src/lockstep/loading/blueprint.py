"""A model whose files are read and checked, before any weights are loaded."""

import contextlib
import hashlib
import json
import logging
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import msgspec

from lockstep import _native
from lockstep.backends.cpu.backend import arithmetic_of, check_supported, with_default_activations
from lockstep.backends.cuda import limits as cuda_limits
from lockstep.base.disk_cache import DiskCache
from lockstep.base.errors import FingerprintError, ModelError, OptionError, one_line
from lockstep.base.options import EngineOptions, MemoryShare
from lockstep.checkpoint.files import open_model
from lockstep.engine.adapter import Adapter
from lockstep.graph.graph import Graph
from lockstep.graph.passes import prepare
from lockstep.loading.adapters import Targets, read_adapter
from lockstep.loading.fingerprints import (
    Identity,
    identity_of_text,
    select_options,
    split_fingerprint,
)
from lockstep.loading.generation_config import GenerationConfigError
from lockstep.loading.sources import Source, read_source
from lockstep.media.modalities import Modalities

_log = logging.getLogger("lockstep")


@dataclass(frozen=True)
class Blueprint:
    name: str
    commit: str | None  # on the hub
    source: Source
    graph: Graph  # after the passes, for the context that was asked for
    options: EngineOptions
    memory_share: MemoryShare = field(default_factory=MemoryShare)
    adapters: dict[str, Adapter] = field(default_factory=dict)  # requests bring them to workers

    @property
    def is_quantized(self) -> bool:
        """Then a GPU gives the CPU's bits."""
        return bool(self.options.quantize) or self.source.tensors.are_quantized

    def recipe(self, **changes: Any) -> str:
        """Returns what `follow_recipe` needs in another process, beside the model's own files."""
        revision = self.options.revision and self.commit
        options = replace(self.options, chat_template=None, modalities=None, date=None, lora=())
        options = replace(options, revision=revision, expect_fingerprint=None, **changes)
        # The standard library's JSON carries file names that are not UTF-8.
        found = asdict(self.source.modalities)
        rest = [self.commit, found, self._contents(), self.memory_share]
        return json.dumps([self.name, asdict(options), *rest, self.source.tensors.are_temporary])

    def recipe_for_successor(self, kv_bytes: int) -> str:
        """Requests are checked against the first worker's cache, whatever memory is free later."""
        return replace(self, memory_share=MemoryShare(is_restart=True)).recipe(
            kv_cache_size=kv_bytes
        )

    def identity(self, arithmetic: dict[str, Any]) -> Identity:
        """`arithmetic` is the back end's."""
        of_text = identity_of_text(self.source, self.options)
        return of_text | self.source.identity(self.graph) | {"arithmetic": arithmetic}

    def _contents(self) -> str:
        source = self.source
        contents = json.dumps([source.tensors.digest, source.tokenizer.digest, source.config])
        return hashlib.sha256(contents.encode()).hexdigest()


def read_blueprint(
    model: str | os.PathLike[str],
    options: EngineOptions,
    modalities: Modalities | None = None,
    *,
    is_draft: bool = False,
) -> Blueprint:
    """`modalities` are those that an earlier reading found."""
    if options.is_device_optional:
        with contextlib.suppress(ModelError, OptionError):  # the CPU says so if it refuses too
            required = replace(options, is_device_optional=False)
            return read_blueprint(model, required, modalities, is_draft=is_draft)
        options = options.on_cpu()
    digest = ""
    if options.expect_fingerprint is not None:
        own, digest = split_fingerprint(options.expect_fingerprint)
        options = replace(options, expect_fingerprint=own)
    blueprint = _read_as_expected(model, options, modalities, is_draft)
    if options.lora and not is_draft:
        targets = Targets.of(blueprint.graph)
        adapters = {name: read_adapter(name, path, targets, options) for name, path in options.lora}
        blueprint = replace(blueprint, adapters=adapters)
    if digest and digest not in (adapter.digest for adapter in blueprint.adapters.values()):
        raise FingerprintError(f"the fingerprint has the adapter {digest!r:.40}; give it as --lora")
    return blueprint


def _read_as_expected(
    model: str | os.PathLike[str],
    options: EngineOptions,
    modalities: Modalities | None,
    is_draft: bool,
) -> Blueprint:
    try:
        return _read(model, options, modalities, is_draft)
    except (FingerprintError, GenerationConfigError) as error:
        if not (options.expect_fingerprint and options.generation_config):
            raise
        try:
            blueprint = _read(
                model, replace(options, generation_config=False), modalities, is_draft
            )
        except FingerprintError:
            raise error from None
        _log.warning("taking --no-generation-config, which gives the fingerprint")
        return blueprint


def _read(
    model: str | os.PathLike[str],
    options: EngineOptions,
    modalities: Modalities | None,
    is_draft: bool,
) -> Blueprint:
    def check(graph: Graph, is_quantized: bool) -> None:
        limit = max([graph.max_context, *(rope.stretched_context for rope in graph.ropes)])
        if (options.max_context or 0) > limit:
            raise OptionError(
                f"max_context is {options.max_context}, but the model's limit is {limit}"
            )
        graph = prepare(graph, options.max_context or graph.max_context)
        if options.device == "cuda":
            cuda_limits.check_supported(graph, options)
        else:
            check_supported(graph, options, is_quantized)

    is_selecting = options.expect_fingerprint is not None
    with loading(model):
        files = open_model(model, options.revision, DiskCache())
        # Weights that do not fit the memory as they are may do so with the selected options.
        first_check = (lambda *_: None) if is_selecting else check
        given = modalities or options.modalities
        source = read_source(files, options, first_check, given)
        files.remember()
        context = options.max_context or source.graph.max_context
        graph = prepare(source.graph, context, keeps_mtp=options.may_use_mtp)
        blueprint = Blueprint(os.fspath(model), files.commit, source, graph, options)

        def completed(options: EngineOptions) -> EngineOptions:
            is_cpu = options.device == "cpu"
            return with_default_activations(options, graph, source.tensors) if is_cpu else options

        if is_selecting:
            try:
                options = select_options(
                    options, lambda x: blueprint.identity(arithmetic_of(graph, completed(x)))
                )
            except FingerprintError:
                # That of a GPU's floats depends on the card, and is checked after the load.
                if options.device != "cuda":
                    raise
            else:
                if (
                    options.device == "cuda"
                    and not replace(blueprint, options=options).is_quantized
                ):
                    raise OptionError(
                        "the fingerprint is that of floats on a CPU, so give device cpu"
                    )
            check(source.graph, bool(source.tensors.block_types))
    if source.tensors.are_quantized and (options.quantize or options.activations == "bf16"):
        if not is_draft:
            option = "quantize" if options.quantize else "activations"
            raise OptionError(f"{model} is quantised already, so leave out {option}")
        options = replace(options, quantize=None)
    return replace(blueprint, options=completed(options))


def follow_recipe(recipe: str) -> Blueprint:
    name, options, commit, found, contents, share, is_temporary = json.loads(recipe)
    modalities = msgspec.convert(found, Modalities)
    logging.disable(logging.WARNING)  # the process that wrote the recipe gave these warnings
    try:
        # Naming a commit may ask the hub, so only if the remembered listing has moved on.
        if commit and not options["revision"] and _remembered_commit(name) != commit:
            options["revision"] = commit
        blueprint = read_blueprint(name, EngineOptions(**options), modalities)
    finally:
        logging.disable(logging.NOTSET)
    if blueprint._contents() != contents:
        raise ModelError(f"the files of {name} have changed since they were first read")
    blueprint.source.tensors.are_temporary = is_temporary
    return replace(blueprint, memory_share=MemoryShare(*share))


def _remembered_commit(name: str) -> str | None:
    with loading(name):
        return open_model(name, None, DiskCache()).commit


@contextlib.contextmanager
def loading(model: str | os.PathLike[str]) -> Iterator[None]:
    """Surrounds each part of a load."""
    try:
        with _native.StandardFloatMode():  # Python rounds too, in the RoPE table
            yield
    except OSError as error:
        raise ModelError(f"cannot read {model}: {one_line(error)}") from None
    except MemoryError:
        raise ModelError(f"the system refused the memory for {model} and its KV cache") from None
