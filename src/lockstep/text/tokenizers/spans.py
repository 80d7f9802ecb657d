"""Finds where in a text each of its tokens came from."""

from collections.abc import Iterable, Iterator

# How far ahead the text is searched, after a token that does not spell it.
_REACH_BYTES = 256


def byte_spans(data: bytes, pieces: Iterable[bytes]) -> Iterator[tuple[int, int]]:
    """Yields the start and stop of each token, given its bytes, widened to whole characters.

    Tokens that do not spell the text, such as an added BOS or a normalised letter, share the gap
    up to the next one that does.
    """
    spans = _exact_spans(data, pieces)
    if data.isascii():
        return spans
    return ((_boundary(data, start, -1), _boundary(data, stop, 1)) for start, stop in spans)


def _exact_spans(data: bytes, pieces: Iterable[bytes]) -> Iterator[tuple[int, int]]:
    position = num_lost = 0
    for piece in pieces:
        start = position
        if data.startswith(piece, position):
            pass
        elif piece.startswith(b" ") and data.startswith(piece[1:], position):
            piece = piece[1:]  # the tokenizer added that space
        elif not num_lost or (start := data.find(piece, position, position + _REACH_BYTES)) < 0:
            num_lost += 1
            continue
        yield from [(position, start)] * num_lost
        position, num_lost = start + len(piece), 0
        yield start, position
    yield from [(position, len(data))] * num_lost


def character_offsets(text: str, pieces: Iterable[bytes]) -> list[int]:
    """Returns the index of the character in which each token starts."""
    data = text.encode()
    offsets = []
    position = offset = 0
    for start, _ in byte_spans(data, pieces):
        offset += len(data[position:start].decode())
        position = start
        offsets.append(offset)
    return offsets


def _boundary(data: bytes, index: int, step: int) -> int:
    while index < len(data) and data[index] & 0xC0 == 0x80:
        index += step
    return index
