"""Decides which modalities a model has."""

from lockstep.errors import ModelError
from lockstep.media import layouts
from lockstep.media.modalities import Layout, Modalities
from lockstep.media.modalities_file import read_modalities
from lockstep.media.tokenizers import NoTokenizer
from lockstep.models.spec import ModelSpec
from lockstep.text.tokenizers.base import Tokenizer

# The path of a file, or what was found before. Either takes the place of what the model says.
Given = str | Modalities | None


def find_modalities(
    given: Given, tokenizer: Tokenizer, vocab_size: int, layout: Layout | None = None
) -> Modalities:
    if given is not None:
        return read_modalities(given, vocab_size) if isinstance(given, str) else given
    if layout is None and layouts.is_orpheus(tokenizer, vocab_size):
        layout = "orpheus"
    return layouts.modalities_of(layout, vocab_size)


def find_for_spec(name: str, given: Given, tokenizer: Tokenizer, spec: ModelSpec) -> Modalities:
    """A model needs no tokenizer if none of its ids is text."""
    lacks_tokenizer, layout = isinstance(tokenizer, NoTokenizer), spec.layout
    if lacks_tokenizer and not layout and layouts.is_commavq(spec.vocab_size, spec.max_context):
        layout = "commavq"
    modalities = find_modalities(given, tokenizer, spec.vocab_size, layout)
    if lacks_tokenizer and modalities.num_ids < spec.vocab_size:
        why = f", and {given} leaves some of its ids as text" if isinstance(given, str) else ""
        raise ModelError(f"{name} has neither tokenizer.json nor tokenizer.model{why}")
    return modalities


def identity_of(modalities: Modalities) -> dict[str, object]:
    """For the fingerprint: an id's kind decides the text, and so where a stop string matches."""
    if modalities.is_text_only:
        return {}
    return {"modalities": [modalities.ranges, modalities.frame_tokens]}
