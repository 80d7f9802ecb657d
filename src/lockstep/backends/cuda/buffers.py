"""What all layers share: the step's words, attention's partial results, and the KV cache."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from lockstep.backends.cuda import tiles
from lockstep.backends.cuda.batch import DIRECTORY_WORDS, PAGE_SIZE, BatchLayout, View
from lockstep.backends.cuda.device import Device
from lockstep.backends.cuda.kernels.attention import count_lanes, count_partial_floats
from lockstep.backends.cuda.kernels.rope import QUERY_SCALE_BYTES, SCALE_BYTES
from lockstep.backends.cuda.weights import padded
from lockstep.engine.limits import EXTRA_PLACES, MAX_RUNNING
from lockstep.graph.ops import Attend, Paged

# The last job to be admitted may be the widest beam search.
MAX_RUNS = 2 * MAX_RUNNING + EXTRA_PLACES
_PARTIAL_FLOATS = 1 << 24  # enough to decode over a million keys of Llama's shape, split by split


def pad_rows(num_rows: int) -> int:
    return next((size for size in tiles.GRAPH_ROWS if size >= num_rows), num_rows)


class Reader(NamedTuple):
    """A layer of attention."""

    memory: Paged
    num_heads: int  # of this rank's queries
    indexed: Paged | None = None  # its indexer's keys, if it selects
    num_selected: int = 0

    @classmethod
    def of(cls, op: Attend) -> "Reader":
        if index := op.selection:
            return cls(op.memory, len(op.heads), index.memory, index.num_selected)
        return cls(op.memory, len(op.heads))

    @property
    def view(self) -> View:
        memory = self.memory
        num_lanes = count_lanes(memory.num_heads, memory.head_size)
        group, pool = self.num_heads // memory.num_heads, self.indexed.pool if self.indexed else 1
        return View(memory.group, memory.window, group, num_lanes, self.num_selected, pool)


class Buffers:
    def __init__(
        self,
        readers: Sequence[Reader],
        device: Device,
        kv_type: torch.dtype,
        max_rows: int,
        context: int,
        is_exact: bool = False,
    ) -> None:
        self.device, self.max_rows = device, pad_rows(max_rows)
        self.max_read_rows = min(self.max_rows, pad_rows(MAX_RUNNING))
        layers = list(dict.fromkeys(reader.memory for reader in readers))
        form = self.form = tiles.AttentionForm.of(kv_type.itemsize, is_exact)
        partial_floats = max(count_partial_floats(x.num_heads, x.head_size, form) for x in layers)
        # A step with few queries launches no prefill kernel, so all of its splits must have room.
        least_partials = form.decode.queries * -(-context // form.split_keys)
        max_partials = max(least_partials, _PARTIAL_FLOATS // partial_floats)
        self.partials = device.zeros(max_partials, partial_floats)

        views = tuple(dict.fromkeys(reader.view for reader in readers))
        self.layout = BatchLayout(views, form, max_partials, self.max_rows)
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

        indices = [reader.indexed for reader in readers if reader.indexed]
        num_pools = max((context // x.pool for x in indices), default=0)
        self.index_scores = device.zeros(tiles.MULTIPROCESSORS, num_pools, dtype=torch.int32)
        self._places = _place_layers([*layers, *indices], form)
        num_halves = 2 if any(layer.has_values for layer in layers) else 1
        num_planes = 1 + max(plane for plane, _ in self._places.values())
        width = max(own.stop for _, own in self._places.values())
        # [planes, pages, keys and values, elements]
        self.cache = device.zeros(num_planes, 0, num_halves, width, dtype=kv_type)
        self.page_bytes: int = num_planes * num_halves * width * kv_type.itemsize

    def take_pages(self, count: int) -> None:
        """Allocates the cache, last of all, from the memory that is left. It must start finite."""
        num_planes, _, *page = self.cache.shape
        self.cache = self.device.zeros(num_planes, count, *page, dtype=self.cache.dtype)

    def take_states(self, count: int, num_floats: int) -> None:
        self.states = self.device.zeros(count, num_floats)

    def new_queries(self, num_heads: int, head_size: int) -> torch.Tensor:
        """Returns room for a step's rotated queries."""
        size, name = padded(head_size, self.form.padding), self.form.name
        size += QUERY_SCALE_BYTES.value if name == "levels" else 0
        dtype = torch.float32 if name == "chains" else self.cache.dtype
        return self.device.zeros(self.max_rows, num_heads, size, dtype=dtype)

    def directory(self, reader: Reader) -> torch.Tensor:
        return self.words[DIRECTORY_WORDS * self.layout.views.index(reader.view) :]

    def pages_of(self, layer: Paged) -> torch.Tensor:
        """Returns [pages, keys and values, KV heads, tokens, padded head size]."""
        plane, own = self._places[layer]
        pages = self.cache[plane, :, : 1 + layer.has_values, own]
        return pages.unflatten(2, (layer.num_heads, PAGE_SIZE // layer.pool, -1))


def _place_layers(
    layers: Sequence[Paged], form: tiles.AttentionForm
) -> dict[Paged, tuple[int, slice]]:
    """Returns each layer's plane of the cache, and its elements in each half of a page there.

    Layers of one size have a plane each. Otherwise a group's layers lie side by side in one plane.
    Either way values never lie where keys did: attention needs them finite, and a key may be NaN.
    """
    extra = SCALE_BYTES.value if form.name == "levels" else 0
    rows = {x: padded(x.head_size, form.padding) + extra for x in layers}
    sizes = {x: x.num_heads * PAGE_SIZE // x.pool * row for x, row in rows.items()}
    if len(set(sizes.values())) == 1:
        return {x: (x.place, slice(0, size)) for x, size in sizes.items()}
    places, ends = {}, Counter[int]()
    for layer, size in sizes.items():
        places[layer] = 0, slice(ends[layer.group], ends[layer.group] + size)
        ends[layer.group] += size
    return places
