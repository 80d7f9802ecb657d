"""The kernels at sizes that the small models do not reach: deep products and long contexts."""

import math
import mmap
from dataclasses import replace

import pytest
import torch

from lockstep.backends.cuda import tiles
from lockstep.backends.cuda.batch import DIRECTORY_WORDS, PAGE_SIZE, Run
from lockstep.backends.cuda.buffers import Buffers, Reader
from lockstep.backends.cuda.device import Device
from lockstep.backends.cuda.kernels import attention, experts, matmul, mxfp4, pages, rope, rows
from lockstep.graph.ops import Paged
from support import gpu, tensor_cores  # noqa: F401

SPLIT = tiles.KEYS_PER_SPLIT


def random(seed, *shape, dtype=torch.float32):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(gpu.DEVICE, dtype)


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=gpu.DEVICE)


def same_bits(a, b):
    return torch.equal(a.view(torch.int32), b.view(torch.int32))


def check_tiles(monkeypatch, table, product, exact, depth):
    """On a new card, run these first: the batch chooses the tile, so the promise rests on them."""

    def in_tile(tile, some=slice(None)):
        monkeypatch.setattr(tiles, "choose", lambda *_: tile)
        return product(some)

    first, *others = dict.fromkeys(tile for choices in table.values() for tile in choices)
    expected = in_tile(first)
    # fp32 sums, which tensor cores truncate: a unit in the last place for each 16 terms at worst.
    assert (expected - exact).abs().max() < depth / 16 * 2**-23 * exact.abs().max()
    assert same_bits(in_tile(first, slice(9, 10)), expected[9:10])
    assert [tile for tile in others if not same_bits(in_tile(tile), expected)] == []
    if gpu.INTERPRETED:  # the way of a card without TMA
        monkeypatch.setattr(tiles, "CARD", tiles.Card(89, 99 << 10))
        assert same_bits(in_tile(first), expected)


@pytest.mark.parametrize(
    ("input_type", "dtype", "table"),
    [
        (torch.bfloat16, torch.bfloat16, tiles.DENSE),
        (torch.float16, torch.float16, tiles.DENSE),
        (torch.float32, torch.float32, tiles.GENERAL),
        (torch.float32, torch.bfloat16, tiles.GENERAL),
    ],
)
def test_no_choice_of_tile_changes_a_products_bits(monkeypatch, input_type, dtype, table):
    """The last tile is only partly filled, in rows, in columns and along the depth."""
    num_outputs, depth, num_rows = (72, 576, 12) if gpu.INTERPRETED else (4104, 4160, 200)
    values, bias = random(0, 1, num_outputs, depth, dtype=dtype), random(1, 1, num_outputs)
    weights = matmul.Weights(values, None, bias, num_outputs, False)
    x, residual = random(2, num_rows, depth, dtype=input_type), random(3, num_rows, num_outputs)

    def product(some):
        out = torch.full_like(residual[some], torch.nan)
        matmul.multiply(x[some], weights, out, len(out), residual=residual[some])
        return out

    exact = x.to(dtype).double() @ values[0].double().T + bias + residual
    check_tiles(monkeypatch, table, product, exact, depth)


@pytest.mark.parametrize("is_packed", [False, True], ids=["bf16", "mxfp4"])
def test_no_choice_of_tile_changes_the_bits_of_experts(monkeypatch, is_packed):
    """The depth is gpt-oss's, which ends in the middle of a word of exponents."""
    depth, (width, num_rows) = 2880, (56, 12) if gpu.INTERPRETED else (2880, 400)
    codes = (random(0, 3, width, depth).abs() * 999).long() % 16
    powers = (random(1, 3, width, depth // 32 + 2) * 2).round().clamp(-9, 9)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64, device=gpu.DEVICE)
    values = torch.cat([sizes, -sizes])[codes] * 2 ** powers[..., :-2].repeat_interleave(32, 2)
    stored = values.bfloat16(), None
    if is_packed:
        words = mxfp4.arrange(codes.flatten(0, 1).byte()).view(torch.int32).unflatten(0, (3, -1))
        stored = words, (powers + 127).byte().view(torch.int32).transpose(1, 2).contiguous()
    weights = matmul.Weights(*stored, None, width, False)
    x = random(2, num_rows, depth, dtype=torch.bfloat16)
    owners = torch.arange(num_rows, device=gpu.DEVICE) % 3 // 2 * 2  # the second has no rows

    def product(some):
        is_own = owners[some] == torch.arange(3, device=gpu.DEVICE)[:, None]
        picks = torch.zeros(3, num_rows, dtype=torch.int32, device=gpu.DEVICE)
        picks[:, : is_own.shape[1]] = (~is_own).byte().argsort()
        routes = matmul.Routes(is_own.sum(1).int(), picks, 1)
        out = zeros(is_own.shape[1], width) + torch.nan
        matmul.multiply(x[some], weights, out, len(out), routes=routes)
        return out

    exact = (x.double() @ values.mT)[owners, range(num_rows)]
    check_tiles(monkeypatch, tiles.MXFP4 if is_packed else tiles.EXPERTS, product, exact, depth)


class Layer:
    """One layer's attention over one sequence, whose pages are out of order."""

    HEADS, LENGTH = 3, 2 * SPLIT + 48

    def __init__(self, head_size, window, has_sinks, dtype=torch.float16):
        self.size, self.window = head_size, window
        self.sinks = random(1, self.HEADS) if has_sinks else None
        self.reader = Reader(Paged(1, head_size, window), self.HEADS)
        self.buffers = Buffers([self.reader], Device(), dtype, 128, self.LENGTH)
        self.pages = list(range(self.LENGTH // PAGE_SIZE))[::-1]
        self.buffers.take_pages(len(self.pages))
        self.qkv = random(0, self.LENGTH, self.HEADS + 2, head_size).half().float()
        keys_and_values = self.qkv[:, -2:].unflatten(0, (-1, PAGE_SIZE)).transpose(1, 2)
        self.cache[self.pages, :, 0, :, :head_size] = keys_and_values.to(dtype)

    @property
    def cache(self):
        return self.buffers.pages_of(self.reader.memory)

    def attend(self, start, stop):
        """Returns the result, and how many tasks each kernel had: decode, prefill and merge."""
        buffers, count = self.buffers, stop - start
        words = buffers.layout.pack([Run([0] * count, [self.pages], start, start)], count)
        buffers.device.upload(words, buffers.words)
        queries = zeros(count, self.HEADS, self.cache.shape[-1]).to(self.cache.dtype)
        stored, qkv = (queries, self.cache), self.qkv[start:stop].flatten(1)
        rope.rotate_and_store(qkv, None, 0.0, None, *buffers.slots, *stored, self.size, count)
        out = zeros(count, self.HEADS * self.size) + torch.nan
        batch = buffers.words, buffers.directory(self.reader)
        reach = self.size**-0.5, self.window, self.size
        attention.attend(
            buffers.form, *stored, self.sinks, *batch, out, buffers.partials, *reach, count
        )
        return out, words[1:DIRECTORY_WORDS:2].tolist()

    def exact(self, position):
        seen = self.qkv[max(0, position + 1 - (self.window or self.LENGTH)) : position + 1].double()
        scores = seen[-1, :-2] @ seen[:, -2].T * self.size**-0.5
        if self.sinks is not None:
            scores = torch.cat([scores, self.sinks[:, None]], 1)
        return (scores.softmax(1)[:, : len(seen)] @ seen[:, -1]).flatten()


@pytest.mark.parametrize(
    "settings",
    [
        (20, None, False),
        (128, None, False),
        (64, 128, True),
        (160, SPLIT + 44, True),
        (64, SPLIT + 44, False, torch.float32),
    ],
)
def test_a_token_attends_alike_in_every_kernel(settings):
    layer, edge = Layer(*settings), 2 * SPLIT
    layout, start, stop = layer.buffers.layout, edge - 12, edge + 38
    layer.buffers.layout = replace(layout, max_partials=0)
    prompt, (num_decodes, _, num_merges) = layer.attend(start, stop)
    assert (num_decodes, num_merges) == (0, 0)
    layer.buffers.layout = layout
    for position in (edge - 1, edge):  # the last of a split, and the first
        alone, (_, num_prefills, num_merges) = layer.attend(position, position + 1)
        assert same_bits(alone[0], prompt[position - start])
        # The weights are rounded to fp16, by 2 ** -11 of each, and values are near 1.
        assert (alone[0] - layer.exact(position)).abs().max() < 2**-11
    assert (num_prefills, num_merges) == (0, 1)
    drafts, (_, num_prefills, _) = layer.attend(edge - 3, edge + 2)
    assert num_prefills == 0
    assert same_bits(drafts, prompt[9:14])
    if (layer.window or edge) > SPLIT:
        chunk, (num_decodes, num_prefills, _) = layer.attend(edge - 5, edge + 20)
        assert num_decodes + num_prefills > 2  # one for each split
        assert same_bits(chunk, prompt[7:32])


@pytest.mark.parametrize("count", [1, 30], ids=["decode", "prefill"])
def test_pages_that_have_left_the_window_are_not_read(count):
    layer, start = Layer(16, 50, False), 219
    expected, _ = layer.attend(start, start + count)
    num_left = (start + 1 - layer.window) // PAGE_SIZE
    assert num_left * PAGE_SIZE % tiles.count_tile_keys(16, 2)  # some share a tile with seen keys
    layer.buffers.cache[0, [0, *layer.pages[:num_left]]] = torch.nan
    layer.pages[:num_left] = [0] * num_left
    assert same_bits(layer.attend(start, start + count)[0], expected)


def vast(*shape):
    """Returns zeros, over 2 ** 31 of them. On the host, only what is touched takes memory."""
    count = math.prod(shape)
    assert count > 2**31
    if not gpu.INTERPRETED:
        return zeros(*shape, dtype=torch.float16)
    return torch.frombuffer(mmap.mmap(-1, 2 * count), dtype=torch.float16).view(shape)


def test_attention_reaches_pages_past_two_billion_elements():
    layer, first = Layer(16, None, False), 2**31 // (2 * PAGE_SIZE * 16)
    expected, _ = layer.attend(0, 20)
    layer.buffers.cache = vast(1, first + len(layer.pages), 2, PAGE_SIZE * 16)
    layer.pages = [first + page for page in layer.pages]
    assert same_bits(layer.attend(0, 20)[0], expected)
    assert layer.buffers.cache[0, layer.pages[0]].all()


@pytest.mark.parametrize("shape", [(1, 2**19, 4500), (3, 2**18, 4500)], ids=["page", "layer"])
def test_pages_are_copied_in_order_past_two_billion_elements(shape):
    cache, last = vast(*shape), shape[1] - 1
    used = [0, 1, 2, last - 1, last]
    cache[:, used] = expected = random(0, shape[0], 5, shape[2], dtype=torch.float16)
    pairs = torch.tensor([last, 0, 0, 2, last - 1, last, 2, 1], device=gpu.DEVICE).int()
    pages.copy_pages(cache, pairs, 3)
    assert torch.equal(cache[:, used], expected[:, [4, 1, 4, 3, 3]])


def test_tables_and_weights_are_read_past_two_billion_elements():
    num_experts, depth = 2**9 + 1, 2**16
    values, x = vast(num_experts, 64, depth), random(0, 1, depth, dtype=torch.float16)
    values[-1, :, :64] = torch.eye(64)
    row = zeros(1, depth, dtype=torch.float16)
    rows.look_up(values, torch.tensor([2**15 + 5], device=gpu.DEVICE).int(), row, 1)
    assert row.nonzero().tolist() == [[0, 5]]
    counts, picks = zeros(num_experts, dtype=torch.int32), zeros(num_experts, 1, dtype=torch.int32)
    counts[-1] = 1
    weights = matmul.Weights(values, None, None, 64, False)
    matmul.multiply(x, weights, row, 1, routes=matmul.Routes(counts, picks, 1))
    assert torch.equal(row[:, :64], x[:, :64])


def test_a_nan_reaches_only_the_tokens_that_see_it():
    layer = Layer(16, None, False)
    before, _ = layer.attend(0, 8)
    layer.qkv[5, -1, 3] = torch.nan
    after, _ = layer.attend(0, 8)
    assert same_bits(after[:5], before[:5])
    assert after[5:].isnan().all()
    assert same_bits(layer.attend(0, 3)[0], before[:3])  # now it is stale, in the same page


def test_routing_breaks_ties_low_and_survives_scores_that_are_not_finite():
    scores = torch.tensor([[1, 2, 2, 2, 0], [0, torch.nan, 1, -torch.inf, 0]], device=gpu.DEVICE)
    routes = matmul.Routes(zeros(5, dtype=torch.int32), zeros(5, 2, dtype=torch.int32), 2)
    experts.route(scores, routes, shares := zeros(2, 2), True, 2)
    assert shares[0].tolist() == [0.5, 0.5]
    assert shares[1].isnan().all()
    picks = [
        sorted(own[:count].tolist()) for own, count in zip(routes.picks, routes.counts, strict=True)
    ]
    assert picks == [[3], [0], [1, 2], [], []]
