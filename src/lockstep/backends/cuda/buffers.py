"""What all layers share: the step's words, attention's partial results, and the KV cache."""

import math
from collections.abc import Sequence

import torch

from lockstep.backends.cuda import tiles
from lockstep.backends.cuda.batch import DIRECTORY_WORDS, PAGE_SIZE, BatchLayout, View
from lockstep.backends.cuda.device import Device
from lockstep.backends.cuda.kernels.attention import count_lanes
from lockstep.backends.cuda.weights import padded
from lockstep.engine.limits import EXTRA_PLACES, MAX_RUNNING
from lockstep.graph.ops import Paged

# The last job to be admitted may be the widest beam search.
MAX_RUNS = 2 * MAX_RUNNING + EXTRA_PLACES
_PARTIAL_FLOATS = 1 << 24  # enough to decode over a million keys of Llama's shape, split by split


def pad_rows(num_rows: int) -> int:
    return next((size for size in tiles.GRAPH_ROWS if size >= num_rows), num_rows)


class Buffers:
    def __init__(
        self,
        layers: Sequence[Paged],
        num_heads: int,
        device: Device,
        kv_type: torch.dtype,
        max_rows: int,
        context: int,
    ) -> None:
        """The layers have one shape, and `num_heads` is this rank's number of query heads."""
        self.device, self.max_rows = device, pad_rows(max_rows)
        self.max_read_rows = min(self.max_rows, pad_rows(MAX_RUNNING))
        num_kv_heads, head_size = layers[0].num_heads, layers[0].head_size
        num_lanes, partial_floats = count_lanes(num_kv_heads, head_size)
        decode, prefill = tiles.choose_query_tiles(kv_type.itemsize)
        # A step with few queries launches no prefill kernel, so all of its splits must have room.
        least_partials = decode.queries * -(-context // tiles.KEYS_PER_SPLIT)
        max_partials = max(least_partials, _PARTIAL_FLOATS // (num_lanes * partial_floats))
        self.partials = device.zeros(max_partials, num_lanes, partial_floats)

        views = tuple(dict.fromkeys(View(layer.group, layer.window) for layer in layers))
        group = num_heads // num_kv_heads
        self.layout = BatchLayout(
            views, group, num_lanes, decode, prefill, max_partials, self.max_rows
        )
        max_runs = min(self.max_rows, MAX_RUNS)
        num_words = self.layout.count_words(max_runs, -(-context // PAGE_SIZE))
        self.words = device.zeros(num_words, dtype=torch.int32)
        rows = self.words[self.layout.first_row_word :][: self.max_rows * self.layout.row_words]
        columns = rows.view(-1, self.layout.row_words).unbind(1)
        self.token_ids, self.positions, self.angle_rows, self.row_runs, *self.slots = columns
        self.state_directory = self.words[self.layout.first_row_word - 2 :]
        self.states = device.zeros(0, 0)  # [slots, floats]
        self.page_pairs = device.zeros(2 * MAX_RUNS, dtype=torch.int32)
        self.read_rows = device.zeros(self.max_read_rows, dtype=torch.int32)

        head_size = padded(head_size, 16)
        self.queries = device.zeros(self.max_rows, num_heads, head_size, dtype=kv_type)
        # [a group's layers, pages, keys and values, KV heads, tokens, head size]
        num_places = 1 + max(layer.place for layer in layers)
        shape = num_places, 0, 2, num_kv_heads, PAGE_SIZE, head_size
        self.cache = device.zeros(*shape, dtype=kv_type)
        self.page_bytes: int = num_places * math.prod(shape[2:]) * kv_type.itemsize

    def take_pages(self, count: int) -> None:
        """Allocates the cache, last of all, from the memory that is left. It must start finite."""
        num_layers, _, *page = self.cache.shape
        self.cache = self.device.zeros(num_layers, count, *page, dtype=self.cache.dtype)

    def take_states(self, count: int, num_floats: int) -> None:
        self.states = self.device.zeros(count, num_floats)

    def directory(self, cache_group: int, window: int | None) -> torch.Tensor:
        return self.words[DIRECTORY_WORDS * self.layout.views.index(View(cache_group, window)) :]
