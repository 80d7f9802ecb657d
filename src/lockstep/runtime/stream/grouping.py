"""Groups an answer's tokens by their kind, for the entries of a frame."""

from collections.abc import Sequence

from lockstep.engine.request import TokenScore
from lockstep.media.modalities import Kind, Modalities


class Grouper:
    """Cuts one answer into runs as it comes, and holds video back until its frame is whole."""

    def __init__(self, modalities: Modalities, prompt: Sequence[int]) -> None:
        self._modalities = modalities
        self._num_open = modalities.count_open(prompt)
        self._held: list[TokenScore] = []

    def add(
        self, tokens: Sequence[TokenScore], *, is_last: bool = False
    ) -> list[tuple[Kind, Sequence[TokenScore]]]:
        """Returns the runs that are complete. A video frame that is cut off comes out short."""
        if self._modalities.is_text_only:
            return [("text", tokens)] if tokens else []
        runs, num_open = self._modalities.cut([token.token_id for token in tokens], self._num_open)
        groups: list[tuple[Kind, Sequence[TokenScore]]] = []
        for kind, start, stop in runs:
            if kind != "video" or start > 0:
                groups += self._release()
            if kind == "video":
                self._held += tokens[start:stop]
            else:
                groups.append((kind, tokens[start:stop]))
        self._num_open = num_open
        return groups + (self._release() if is_last or self._num_open == 0 else [])

    def _release(self) -> list[tuple[Kind, Sequence[TokenScore]]]:
        held, self._held = self._held, []
        return [("video", held)] if held else []
