"""Decides which modalities a model has."""

from lockstep.media import layouts
from lockstep.media.modalities import Layout, Modalities
from lockstep.media.modalities_file import read_modalities
from lockstep.text.tokenizers.base import Tokenizer

# A file's path, or modalities that were found earlier. Either overrides the model's own.
GivenModalities = str | Modalities | None


def find_modalities(
    given: GivenModalities, tokenizer: Tokenizer, vocab_size: int, layout: Layout | None = None
) -> Modalities:
    if given is not None:
        return read_modalities(given, vocab_size) if isinstance(given, str) else given
    if layout is None and layouts.is_orpheus(tokenizer, vocab_size):
        layout = "orpheus"
    return layouts.modalities_of(layout, vocab_size)


def identity_of_modalities(modalities: Modalities) -> dict[str, object]:
    """Returns their part of the fingerprint, since an id's kind decides the answer's text."""
    if modalities.is_text_only:
        return {}
    return {"modalities": [modalities.ranges, modalities.frame_tokens]}
