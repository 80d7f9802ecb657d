"""Readers for a `Run` that also write what they read as the stream's entries."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from lockstep.api.answers import BeamReader, Reader
from lockstep.api.results import Beam
from lockstep.api.turns import TurnPart
from lockstep.engine.request import Update
from lockstep.media.modalities import Modalities
from lockstep.runtime.stream.frames import Entry
from lockstep.runtime.stream.framing import Framer


class ChoiceWriter:
    """Reads one choice, and appends its entries to a list. The submission numbers them."""

    def __init__(self, reader: Reader[Any], modalities: Modalities, entries: list[Entry]) -> None:
        self.request = reader.request
        self.is_finished = False
        self._reader = reader
        self._modalities = modalities
        self._entries = entries
        self._framer = Framer(0, self.request, modalities)
        self._text = self._reasoning = ""  # until there is an entry to carry them

    def read(self, update: Update) -> Any:
        piece = self._reader.read(update)
        self.is_finished = self._reader.is_last(piece)
        if isinstance(self._reader, BeamReader):
            self._write_beams(update, piece)
            return piece
        part = piece.part if isinstance(piece, TurnPart) else piece
        self._text += part.text
        self._reasoning += piece.reasoning if isinstance(piece, TurnPart) else ""
        # A stop string may end the answer before the update does.
        shown = replace(
            update,
            tokens=part.tokens,
            finish_reason=part.finish_reason,
            num_accepted=min(update.num_accepted, len(part.tokens)),
        )
        self._write(self._framer.entries(shown))
        return piece

    def is_last(self, piece: Any) -> bool:
        return self._reader.is_last(piece)

    def join(self, pieces: Sequence[Any]) -> Any:
        return self._reader.join(pieces)

    def break_off(self) -> None:
        """Writes the video that waited for the rest of its frame."""
        if not self.is_finished:
            self._write(self._framer.entries(Update(self.request.id, error=""))[:-1])

    def _write(self, entries: list[Entry]) -> None:
        if not entries:
            return
        carrier = next((x for x in reversed(entries) if x.kind == "text"), entries[-1])
        carrier.text, carrier.reasoning = self._text, self._reasoning
        self._text = self._reasoning = ""
        sampling = self.request.sampling
        if entries[0].seq == 0:
            entries[0].seed, entries[0].prompt_length = sampling.seed, len(self.request.prompt)
        for entry in entries:
            entry.choice = sampling.choice_index
        self._entries += entries

    def _write_beams(self, update: Update, beams: list[Beam]) -> None:
        """Writes each beam as a choice of its own."""
        for beam, hypothesis in zip(beams, update.hypotheses, strict=True):
            whole = replace(
                update, tokens=hypothesis.tokens, finish_reason=beam.finish_reason, hypotheses=()
            )
            entries = Framer(0, self.request, self._modalities).entries(whole)
            entries[0].prompt_length = len(self.request.prompt)
            entries[-1].text, entries[-1].score = beam.text, beam.score
            for entry in entries:
                entry.choice = beam.index
            self._entries += entries
