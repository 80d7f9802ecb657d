"""What a model's files give, in the same form for safetensors and for GGUF."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from lockstep.base import exact
from lockstep.base.disk_cache import DiskCache
from lockstep.base.errors import ModelError
from lockstep.base.options import EngineOptions
from lockstep.checkpoint.config import Config
from lockstep.checkpoint.files import ModelFiles
from lockstep.checkpoint.finite import is_finite
from lockstep.checkpoint.gguf import read_gguf
from lockstep.checkpoint.gguf_names import choose_gguf
from lockstep.checkpoint.safetensors_files import read_safetensors
from lockstep.checkpoint.scheme import NO_SCHEME, read_scheme
from lockstep.checkpoint.tensors import Tensors
from lockstep.graph.graph import Graph
from lockstep.graph.ops import Norm
from lockstep.loading.embedders import Embedder, read_pooling
from lockstep.loading.generation_config import find_eos_ids, read_sampling_defaults
from lockstep.loading.gguf_generation import read_gguf_generation
from lockstep.loading.text_source import TextSource, read_text_source
from lockstep.loading.vision import Sight, read_vision
from lockstep.media import layouts
from lockstep.media.finding import GivenModalities, find_modalities
from lockstep.media.modalities import Modalities
from lockstep.media.tokenizers import NoTokenizer
from lockstep.models.as_stored import as_stored
from lockstep.models.family import build_graph
from lockstep.models.gguf.graph import build_gguf_graph
from lockstep.models.gguf.rope import YARN_ATTN_FACTOR
from lockstep.models.unused import refuse_unused
from lockstep.text.prompts.template_files import read_given_template, read_given_tool_template
from lockstep.text.tokenizers.base import NO_TOKENIZER, Tokenizer, has_tokenizer, load_tokenizer

# Sees the graph, and whether the weights are quantised, as soon as both are known.
Check = Callable[[Graph, bool], None]


@dataclass(frozen=True)
class Source(TextSource):
    graph: Graph  # as its family built it
    tensors: Tensors
    config: dict[str, Any]  # the settings that the tensors' digest does not cover
    is_gguf: bool
    embedder: Embedder | None = None

    def identity(self, graph: Graph) -> dict[str, Any]:
        """Returns the weights' part of the fingerprint. `graph` is for the chosen context."""
        identity = {"weights": self.tensors.digest, "config": self.config} | self.sight.identity
        # A short sequence gets LongRoPE's short factors, whether or not a long one would fit.
        if graph.short_context or set(graph.ropes) != set(self.graph.ropes):
            identity["rope"] = "short"
        return identity

    def check_weights(self, cache: DiskCache) -> None:
        """Checks that all tensors are used and finite, once the back end has taken its own."""
        self._check_all_used()
        is_known = cache.read(key := f"all finite {self.tensors.digest} {self.config}") is not None
        if not is_known:
            self._check_finite()
        self.tensors.check_unchanged()
        if not is_known:
            cache.write(key, b"yes")

    def _check_finite(self) -> None:
        """A row that is only looked up harms only its own token, which may never be used."""
        graph, tensors = self.graph, self.tensors
        table = tensors.find(f"{graph.embedding.parts[0].module}.weight")
        for tensor in tensors.used():
            if (tensor.name != table or graph.is_tied) and not is_finite(tensor):
                raise ModelError(f"the weights are damaged: {tensor.name} holds NaN or infinity")

    def _check_all_used(self) -> None:
        ignored = {self.tensors.find(f"{module}.weight") for module in self.graph.ignored}
        unused = self.tensors.unused - ignored
        if not self.is_gguf:
            config = Config("config.json", self.config)
            refuse_unused(unused, config, self.graph)
        elif unused:  # there, a tensor's presence is what says to apply it
            raise ModelError(f"the model has {min(unused)}, which Lockstep does not support")


def read_source(
    files: ModelFiles, options: EngineOptions, check: Check, given: GivenModalities
) -> Source:
    """Reads all but the weights' bytes. A refusal by `check` may spare a download."""
    if files.is_adapter:
        raise ModelError(
            f"{files.name} is a LoRA adapter; load its base model, and give it as --lora NAME=PATH"
        )
    filename = choose_gguf(files)
    if filename is None:
        source = _from_safetensors(files, options, check, given)
    else:
        source = _from_gguf(files, filename, options, check, given)
    if (mtp := source.graph.mtp) and not _is_stored(mtp, source.tensors):
        source = replace(source, graph=replace(source.graph, mtp=None))
    return source.fitted_to_modalities()


def _is_stored(mtp: Graph, tensors: Tensors) -> bool:
    """Many copies of a model leave its MTP layer out, whatever their config says."""
    return f"{mtp.all(Norm)[0].gains.module}.weight" in tensors.view(mtp.renames)


def _from_safetensors(
    files: ModelFiles, options: EngineOptions, check: Check, given: GivenModalities
) -> Source:
    files.require("config.json")
    config = files.config("config.json")
    graph, embedder, folders, pooling = read_pooling(files, config, build_graph(config))
    scheme = read_scheme(config)
    check(graph, scheme != NO_SCHEME or files.has("hf_quant_config.json"))
    tokenizer = load_tokenizer(files) if has_tokenizer(files) else NoTokenizer()
    modalities = _modalities_of(files.name, given, tokenizer, graph)
    text = read_text_source(
        files, options, tokenizer, modalities, graph.vocab_size, graph.max_context
    )
    tensors = read_safetensors(files, graph.renames, scheme, folders)
    graph, sight = read_vision(
        files, as_stored(graph, config, tensors), tokenizer, tensors, options
    )
    text = replace(text, sight=sight)
    values = config.values | ({"pooling": pooling} if embedder else {})
    return Source(
        **vars(text), graph=graph, tensors=tensors, config=values, is_gguf=False, embedder=embedder
    )


def _from_gguf(
    files: ModelFiles,
    filename: str,
    options: EngineOptions,
    check: Check,
    given: GivenModalities,
) -> Source:
    from lockstep.text.tokenizers.from_gguf import build_tokenizer
    from lockstep.text.tokenizers.gguf_vocabulary import Vocabulary

    gguf = read_gguf(files, filename)
    metadata = gguf.metadata
    check(graph := build_gguf_graph(gguf), bool(gguf.tensors.block_types))
    vocabulary = Vocabulary(metadata)
    tokenizer = build_tokenizer(vocabulary, gguf.tensors.digest)
    modalities = _modalities_of(files.name, given, tokenizer, graph)
    if options.chat_template is None:
        template = metadata.text("tokenizer.chat_template", "") or None
        tool_template = metadata.text("tokenizer.chat_template.tool_use", "") or None
    else:
        template = read_given_template(options.chat_template)
        tool_template = read_given_tool_template(options.chat_template)
    generation = read_gguf_generation(metadata, vocabulary.end_ids)
    eos_token_ids = find_eos_ids([generation], tokenizer, graph.vocab_size)
    defaults = read_sampling_defaults(generation, options, graph.max_context)
    text = TextSource(tokenizer, template, tool_template, eos_token_ids, defaults, modalities)
    text = replace(text, sight=Sight(why_not="a GGUF file is read as a text model"))
    config = _reading_of(metadata, graph)
    return Source(**vars(text), graph=graph, tensors=gguf.tensors, config=config, is_gguf=True)


def _reading_of(metadata: Config, graph: Graph) -> dict[str, Any]:
    """Where the same bytes could give other bits, the fingerprint says how they were read."""
    given = metadata.values.get(f"{metadata.text('general.architecture')}.{YARN_ATTN_FACTOR}")
    if given and exact.to_float32(given) != exact.to_float32(max(x.amplitude for x in graph.ropes)):
        return {YARN_ATTN_FACTOR: "not applied"}
    return {}


def _modalities_of(
    name: str, given: GivenModalities, tokenizer: Tokenizer, graph: Graph
) -> Modalities:
    """A model needs no tokenizer if none of its ids is text."""
    lacks_tokenizer, layout = isinstance(tokenizer, NoTokenizer), graph.layout
    if lacks_tokenizer and not layout and layouts.is_commavq(graph.vocab_size, graph.max_context):
        layout = "commavq"
    modalities = find_modalities(given, tokenizer, graph.vocab_size, layout)
    if lacks_tokenizer and modalities.num_ids < graph.vocab_size:
        why = f", and {given} leaves some of its ids as text" if isinstance(given, str) else ""
        raise ModelError(f"{name} has {NO_TOKENIZER}{why}")
    return modalities
