"""Lists the layouts of ids that Lockstep knows, and recognises a model that has one."""

from lockstep.media.modalities import IdRange, Layout, Modalities
from lockstep.text.tokenizers.base import Tokenizer

# Orpheus adds <custom_token_0> and those after it to Llama 3's vocabulary.
_CUSTOM_TOKEN_0 = 128256
END_OF_TEXT = 128009
START_OF_SPEECH, END_OF_SPEECH, START_OF_HUMAN, END_OF_HUMAN, START_OF_AI = range(128257, 128262)
FIRST_CODE = _CUSTOM_TOKEN_0 + 10
CODEBOOK_SIZE = 4096
CODES_PER_FRAME = 7  # each place in a frame has ids of its own
_LAST_CODE = FIRST_CODE + CODES_PER_FRAME * CODEBOOK_SIZE - 1

# commaVQ starts a frame with this id, which 8 rows of 16 codes follow.
_FRAME_START = 1024
_FRAME_TOKENS = 1 + 8 * 16


def modalities_of(layout: Layout | None, vocab_size: int) -> Modalities:
    match layout:
        case "imagegpt":
            return Modalities((IdRange(0, vocab_size - 1, "vision"),), layout=layout)
        case "orpheus":
            return Modalities((IdRange(FIRST_CODE, _LAST_CODE, "audio"),), layout=layout)
        case "commavq":
            return Modalities((IdRange(0, _FRAME_START, "video"),), _FRAME_TOKENS, layout)
    return Modalities()


def is_orpheus(tokenizer: Tokenizer, vocab_size: int) -> bool:
    return vocab_size > _LAST_CODE and all(
        tokenizer.piece_id(f"<custom_token_{id - _CUSTOM_TOKEN_0}>") == id
        for id in (START_OF_SPEECH, FIRST_CODE, _LAST_CODE)
    )


def is_commavq(vocab_size: int, context: int) -> bool:
    """Returns whether a model that has no tokenizer has commaVQ's sizes."""
    return vocab_size == _FRAME_START + 1 and context % _FRAME_TOKENS == 0


def end_ids(modalities: Modalities, listed: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the ids that end an answer, given those that the model's files list."""
    match modalities.layout:
        case "orpheus":
            return tuple(sorted({*listed, END_OF_SPEECH}))
        case "imagegpt" | "commavq":  # a config may have inherited an id that is a pixel or code
            return tuple(id for id in listed if modalities.kind_of(id) == "text")
    return listed
