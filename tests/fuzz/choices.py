"""Turns a fuzzer's bytes into choices, so that a small change to them changes a case a little."""

import copy
import math

SCALARS = [
    *(None, True, False, 0, 1, -1, 2, 3, 7, 64, 404, 405, 4097, 2**24, 2**31, 2**32, 10**30),
    *(0.5, 1.0, 1.0000001, 1e-320, 1e-46, 1e15, 1e300, math.nan, math.inf),
    *(
        "",
        " ",
        "a",
        "1",
        "..",
        "~x",
        "a\nb",
        "\0",
        "\ud800",
        "🐔",
        "<|end|>",
        "x" * 5000,
        "9" * 5000,
    ),
]
_NUMBERS = [0, 1, 2, 0x7F, 0x80, 0xFF, 2**16, 2**31, 2**32 - 1, 2**63, 2**64 - 1]


class Choices:
    """Once the bytes are used up, each choice is the first."""

    def __init__(self, data):
        self._bytes = iter(data)

    def below(self, limit):
        size = max(1, ((limit - 1).bit_length() + 7) // 8)
        return int.from_bytes(bytes(next(self._bytes, 0) for _ in range(size))) % limit

    def of(self, options):
        options = list(options)
        return options[self.below(len(options))]

    def some(self, options, most):
        return [self.of(options) for _ in range(self.below(most + 1))]

    def value(self, words=(), depth=2):
        """Of JSON. `words` are strings that mean something to the parser."""
        match self.below(8) if depth else 0:
            case 5:
                return [self.value(words, depth - 1) for _ in range(self.below(4))]
            case 6:
                keys = self.some([*words, "a"], 3)
                return {key: self.value(words, depth - 1) for key in keys}
            case 7 if words:
                return self.of(words)
        return self.of(SCALARS)

    def changed(self, original, words=()):
        """A JSON value with a few of its parts replaced, removed or added to."""
        root = [copy.deepcopy(original)]
        for _ in range(1 + self.below(2)):
            parent, key = root, 0
            while isinstance(inner := parent[key], dict | list) and inner and self.below(8) < 7:
                parent, key = (
                    inner,
                    self.of(inner if isinstance(inner, dict) else range(len(inner))),
                )
            action = self.below(6)
            if action == 0 and parent is not root:
                del parent[key]
            elif action == 1 and isinstance(parent, dict):
                parent[self.of([*words, "a", "9" * 30, "\ud800"])] = self.value(words)
            else:
                parent[key] = self.value(words)
        return root[0]

    def damaged(self, original, within=None):
        """Bytes with a few faults, which begin in the first `within` of them."""
        data = bytearray(original)
        for _ in range(1 + self.below(3)):
            at = self.below(max(1, min(len(data), within or len(data))))
            match self.below(8):
                case 0:
                    del data[at:]
                case 1:
                    del data[at : at + 1 + self.below(16)]
                case 2:
                    data[at:at] = data[self.below(at + 1) : at][:64]
                case 3:
                    size = self.of([1, 4, 8])
                    data[at : at + size] = self.of(_NUMBERS).to_bytes(8, "little")[:size]
                case _:
                    data[at : at + 1] = [self.below(256)]
        return bytes(data)
