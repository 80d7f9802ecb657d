"""The sampler's buffers and the order of its kernels. Only `Batch.scores` waits for the device."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton

from lockstep.backends.cuda.kernels.launching import IEEE
from lockstep.backends.cuda.sampling import blocks, editing, finishing, layout, truncating
from lockstep.backends.cuda.sampling.rows import Row, RowWriter
from lockstep.engine.plan import Segment
from lockstep.engine.request import TokenScore

_RECORD_WORDS = layout.RECORD_WORDS.value


class Batch:
    """The rows of one launch. Several batches may be on their way at once."""

    def __init__(self, rows: Sequence[Row], results: torch.Tensor) -> None:
        self._rows, self._results = rows, results
        self.flags: int = functools.reduce(operator.or_, [row.flags for row in rows], 0)
        self.records = np.frombuffer(bytearray().join([row.record for row in rows]), np.int64)
        fields = self.records.reshape(len(rows), _RECORD_WORDS)
        self._extras: torch.Tensor | None = None
        if extras := bytearray().join([row.extras for row in rows]):
            self._extras = _pinned(np.frombuffer(extras, np.int32), results.device).to(
                results.device, non_blocking=True
            )
            sizes = np.array([len(row.extras) for row in rows])
            fields[:, layout.EXTRAS.value] = self._extras.data_ptr() + sizes.cumsum() - sizes
        counts = fields[:, layout.NUM_ALTERNATIVES.value]
        self._alternatives = results.new_empty((counts.sum(), 2))
        starts = 8 * (counts.cumsum() - counts)
        fields[:, layout.ALTERNATIVES.value] = self._alternatives.data_ptr() + starts
        self._arrival: torch.cuda.Event | None = None

    def download(self) -> None:
        """Starts copying the results to the host. The next launch would overwrite them."""
        self._downloads = [
            on_device.to("cpu", non_blocking=True, copy=True)
            for on_device in (self._results, self._alternatives)
        ]
        if self._results.is_cuda:
            self._arrival = torch.cuda.current_stream(self._results.device).record_event()

    def unload(self) -> None:
        """Frees the rows' extras, which with penalties hold a whole sequence for each row.

        torch gives the memory only to later work on this stream, so the launch may still run.
        """
        self._extras = None

    def scores(self) -> list[TokenScore]:
        if self._arrival is not None:
            self._arrival.synchronize()
        results, pairs = (download.numpy() for download in self._downloads)
        token_ids, logprobs = results[:, : len(self._rows)]
        scores = list(map(TokenScore, token_ids.tolist(), logprobs.view(np.float32).tolist()))
        alternatives, end = pairs.reshape(-1).view("i4,f4").tolist(), 0
        for index, row in enumerate(self._rows if alternatives else ()):
            own, end = alternatives[end : end + row.num_alternatives], end + row.num_alternatives
            if row.flags & layout.PROCESSED.value:
                own = [pair for pair in own if pair[1] > -math.inf]
            if not math.isnan(scores[index].logprob):
                scores[index] = scores[index]._replace(alternatives=tuple(own))
        return scores


class Sampler:
    """Use it from one stream: `load` some rows, `launch` or replay that, and `download`."""

    def __init__(self, vocab_size: int, max_rows: int, device: torch.device) -> None:
        if vocab_size > layout.MAX_VOCAB_SIZE:
            raise ValueError(f"a vocabulary of {vocab_size} is over {layout.MAX_VOCAB_SIZE}")
        self._writer = RowWriter(vocab_size)
        self._num_blocks = triton.cdiv(vocab_size, layout.BLOCK.value)
        max_blocks = triton.next_power_of_2(self._num_blocks)
        pitch = self._num_blocks * layout.BLOCK.value

        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        def summaries() -> torch.Tensor:
            empty = zeros(max_rows, layout.SUMMARY_ARRAYS.value, max_blocks)
            empty[:, layout.BLOCK_BESTS.value :] = layout.NO_KEY.value
            return empty

        self._records = zeros(max_rows * _RECORD_WORDS)
        # A multiple of 16 bytes apart, or the kernels would be compiled anew for some sizes.
        self._results = zeros(2, 4 * triton.cdiv(max_rows, 4), dtype=torch.int32)
        # The last launch's, by row. A row that is no distribution has 0, so all can be fed back.
        self.tokens = self._results[0, :max_rows]
        self._loaded = Batch([], self._results)  # kept, since the records point into it
        # Each kernel takes those that it names.
        self._arguments = {
            "records": self._records,
            "copies": zeros(max_rows, pitch, dtype=torch.float32),
            "lists": zeros(max_rows, pitch),  # counts of tokens, and later the candidates' keys
            "own_summaries": summaries(),
            "edited_summaries": summaries(),
            "truncated_summaries": summaries(),
            "notes": zeros(max_rows, layout.NOTE_WORDS.value),
            "tokens": self.tokens,
            "logprobs": self._results[1],
            "vocab_size": vocab_size,
            "max_blocks": max_blocks,
            "pitch": pitch,
        }

    def describe(self, segments: list[Segment]) -> list[Row]:
        """Returns a row for each result. It reads no pick's last token, which may be unknown."""
        return self._writer.describe(segments)

    def load(self, rows: Sequence[Row]) -> Batch:
        """Uploads the rows for the next launch. Any further rows of that launch are padding."""
        self._loaded.unload()
        batch = Batch(rows, self._results)
        records = np.zeros(max(len(self._loaded.records), len(batch.records)), np.int64)
        records[: len(batch.records)] = batch.records
        self._records[: len(records)].copy_(_pinned(records, self.tokens.device), non_blocking=True)
        self._loaded = batch
        return batch

    def launch(self, logits: torch.Tensor, fed: torch.Tensor, batch: Batch | None = None) -> None:
        """Samples each row. `fed` has the token at its position, and missing columns are -inf.

        Without `batch`, the launch serves any rows, and can be captured in a graph. With it, the
        kernels that would find nothing to do are left out.
        """
        num_rows, width = logits.shape
        if num_rows > len(self.tokens):
            raise ValueError(f"{num_rows} rows of logits are more than {len(self.tokens)}")
        given = {"logits": logits, "stride": logits.stride(0), "width": width, "fed": fed}
        arguments = self._arguments | given
        by_block, by_row = (self._num_blocks, num_rows), (num_rows,)
        stages: list[tuple[Any, tuple[int, ...], int]] = [
            (blocks.summarize_own, by_block, layout.USED.value),
            (editing.edit, by_row, layout.EDITED.value),
            (blocks.summarize_edited, by_block, layout.EDITED.value),
            (truncating.list_candidates, by_block, layout.TRUNCATED.value),
            (truncating.find_cutoffs, by_row, layout.TRUNCATED.value),
            (blocks.race, by_block, layout.NOISY.value),
            (blocks.weigh, by_block, layout.USED.value),
            (finishing.finish, by_row, layout.USED.value),
        ]
        for kernel, grid, flags in stages:
            if batch is None or batch.flags & flags:
                named = [arguments[name] for name in kernel.arg_names]
                kernel[grid](*named, num_warps=4 if grid is by_block else 8, **IEEE)


def _pinned(values: np.ndarray[Any, Any], device: torch.device) -> torch.Tensor:
    """torch does not reuse such memory until the copies from it are done."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor
