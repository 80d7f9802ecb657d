"""The kernels at sizes that the small models do not reach: split depths and long contexts."""

import itertools
import math
import mmap
from types import SimpleNamespace

import pytest
import torch

from lockstep.backends.cuda import tiles
from lockstep.backends.cuda.batch import PAGE_SIZE, Run
from lockstep.backends.cuda.buffers import Buffers
from lockstep.backends.cuda.device import Device
from lockstep.backends.cuda.kernels import attention, experts, matmul, pages, rope, rows
from support import gpu, tensor_cores  # noqa: F401


def random(seed, *shape, dtype=torch.float32):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(gpu.DEVICE, dtype)


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=gpu.DEVICE)


def same_bits(a, b):
    return torch.equal(a.view(torch.int32), b.view(torch.int32))


OTHER_TILES = [
    tiles.Tile(*sizes) for sizes in itertools.product([64, 128], [16, 128], [4, 8], [3])
] * (not gpu.INTERPRETED)


def check_tiles(monkeypatch, tables, product, exact, depth):
    """On a new card, run these first: they also print the tiles that a tuner must avoid."""

    def in_tile(tile, some=slice(None)):
        monkeypatch.setattr(tiles, "choose", lambda *_: tile)
        return product(some)

    def differs(tile):
        return not same_bits(in_tile(tile), expected)

    first, *others = dict.fromkeys(tile for table in tables for tile in table.values())
    expected = in_tile(first)
    # fp32 sums, which tensor cores truncate: a unit in the last place for each 16 terms at worst.
    assert (expected - exact).abs().max() < depth / 16 * 2**-23 * exact.abs().max()
    assert same_bits(in_tile(first, slice(9, 10)), expected[9:10])
    if tables != [tiles.FLOAT32]:  # whose larger tiles would not fit shared memory
        print("other bits:", list(filter(differs, OTHER_TILES)))
    assert list(filter(differs, others)) == []


@pytest.mark.parametrize(
    ("dtype", "tables"),
    [
        (torch.bfloat16, [tiles.SPLIT, tiles.WHOLE]),
        (torch.float32, [tiles.FLOAT32]),
        (torch.float16, [tiles.SPLIT, tiles.WHOLE]),
    ],
)
def test_no_choice_of_tile_changes_a_products_bits(monkeypatch, dtype, tables):
    num_outputs, depth, num_rows = (128, 1536, 12) if gpu.INTERPRETED else (4096, 4096, 200)
    num_splits = tiles.count_splits(num_outputs, depth // tiles.DEPTH_STEP)
    assert num_splits > 2  # two would add up alike in either order
    values, bias = random(0, 1, num_outputs, depth, dtype=dtype), random(1, 1, num_outputs)
    weights = matmul.Weights(values, None, bias, num_outputs, False, num_splits)
    x, residual = random(2, num_rows, depth, dtype=dtype), random(3, num_rows, num_outputs)
    scratch = matmul.Scratch(zeros(1 << 22) + torch.nan, zeros(4096, dtype=torch.int32))

    def product(some):
        out = torch.full_like(residual[some], torch.nan)
        matmul.multiply(x[some], weights, out, len(out), scratch, residual=residual[some])
        return out

    exact = x.double() @ values[0].double().T + bias + residual
    check_tiles(monkeypatch, tables, product, exact, depth)
    assert not scratch.counters.any()


def test_no_choice_of_tile_changes_the_bits_of_experts_in_mxfp4(monkeypatch):
    """At gpt-oss's depth, whose last step has half a word of exponents."""
    depth, (num_outputs, width, num_rows) = 2880, (128, 64, 12)
    if not gpu.INTERPRETED:
        num_outputs, width, num_rows = 2944, 2880, 400
    codes = (random(0, 3, num_outputs, depth).abs() * 999).long() % 16
    powers = (random(1, 3, num_outputs, depth // 32 + 2) * 2).round().clamp(-9, 9)
    words = (powers + 127).byte().view(torch.int32).transpose(1, 2).contiguous()
    packed = (codes[..., ::2] | codes[..., 1::2] << 4).byte()
    weights = matmul.Weights(packed, words, None, width, False, 1)
    x = random(2, num_rows, depth, dtype=torch.bfloat16)
    owners = torch.arange(num_rows, device=gpu.DEVICE) % 3 // 2 * 2  # the second has no rows

    def product(some):
        is_own = owners[some] == torch.arange(3, device=gpu.DEVICE)[:, None]
        picks = torch.zeros(3, num_rows, dtype=torch.int32, device=gpu.DEVICE)
        picks[:, : is_own.shape[1]] = (~is_own).byte().argsort()
        routes = matmul.Routes(is_own.sum(1).int(), picks, 1)
        out = zeros(is_own.shape[1], width) + torch.nan
        matmul.multiply(x[some], weights, out, len(out), None, routes=routes)
        return out

    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64, device=gpu.DEVICE)
    values = torch.cat([sizes, -sizes])[codes] * 2 ** powers[..., :-2].repeat_interleave(32, 2)
    exact = (x.double() @ values[:, :width].mT)[owners, range(num_rows)]
    check_tiles(monkeypatch, [tiles.EXPERTS], product, exact, depth)


def test_the_tables_keep_to_the_sizes_that_memory_is_taken_for():
    for table in (tiles.WHOLE, tiles.SPLIT, tiles.EXPERTS, tiles.FLOAT32):
        for most_rows, tile in table.items():
            assert tiles.MOST_COLUMNS % tile.columns == 0
            assert not tile.spreads_splits or most_rows <= tiles.MOST_SPREAD_ROWS


class Layer:
    """One layer's attention over one sequence, whose pages are out of order."""

    HEADS, LENGTH = 3, 560

    def __init__(self, head_size, window, has_sinks):
        self.size, self.window = head_size, window
        self.sinks = random(1, self.HEADS) if has_sinks else None
        layers = [SimpleNamespace(attention=SimpleNamespace(window=window))]
        own_heads = range(self.HEADS), range(1)
        spec = SimpleNamespace(own_heads=own_heads, head_size=head_size, layers=layers)
        self.buffers = Buffers(spec, Device(), torch.float16, self.LENGTH, self.LENGTH)
        self.pages = list(range(self.LENGTH // PAGE_SIZE))[::-1]
        self.buffers.take_pages(len(self.pages))
        self.qkv = random(0, self.LENGTH, self.HEADS + 2, head_size).half().float()
        keys_and_values = self.qkv[:, -2:].unflatten(0, (-1, PAGE_SIZE)).transpose(1, 2)
        self.buffers.cache[0, self.pages, :, 0, :, :head_size] = keys_and_values.half()

    def attend(self, start, stop):
        """Also gives the number of tasks."""
        buffers, count = self.buffers, stop - start
        words = buffers.layout.pack([Run([0] * count, self.pages, start, start)], count)
        buffers.device.upload(words, buffers.words)
        stored, qkv = (buffers.queries, buffers.cache[0]), self.qkv[start:stop].flatten(1)
        rope.rotate_and_store(qkv, None, 0.0, None, buffers.slots, *stored, self.size, count)
        out = zeros(count, self.HEADS * self.size) + torch.nan
        batch = buffers.words, buffers.directory(self.window), buffers.positions
        reach = self.size**-0.5, self.window, self.size
        attention.attend(*stored, self.sinks, *batch, out, buffers.scratch, *reach, count)
        return out, words[1]

    def exact(self, position):
        seen = self.qkv[max(0, position + 1 - (self.window or self.LENGTH)) : position + 1].double()
        scores = seen[-1, :-2] @ seen[:, -2].T * self.size**-0.5
        if self.sinks is not None:
            scores = torch.cat([scores, self.sinks[:, None]], 1)
        return (scores.softmax(1)[:, : len(seen)] @ seen[:, -1]).flatten()


@pytest.mark.parametrize("settings", [(20, None, False), (160, 300, True)])
def test_a_token_attends_alike_alone_in_a_prompt_and_shared_out(monkeypatch, settings):
    layer = Layer(*settings)
    with monkeypatch.context() as patch:
        patch.setattr(tiles, "ATTENTION_PROGRAMS", 1)
        prompt, num_tasks = layer.attend(500, 530)
        assert num_tasks == 2
    for position in (511, 512):  # the last of a split, and the first
        alone, num_tasks = layer.attend(position, position + 1)
        assert num_tasks > 1
        assert same_bits(alone[0], prompt[position - 500])
        # The weights are rounded to fp16, by 2 ** -11 of each, and values are near 1.
        assert (alone[0] - layer.exact(position)).abs().max() < 2**-11
    drafts, _ = layer.attend(509, 515)
    assert same_bits(drafts, prompt[9:15])
    assert not layer.buffers.scratch.counters.any()


def vast(*shape):
    """Of more than 2 ** 31 elements. On the host, only what is touched takes memory."""
    count = math.prod(shape)
    assert count > 2**31
    if not gpu.INTERPRETED:
        return zeros(*shape, dtype=torch.float16)
    return torch.frombuffer(mmap.mmap(-1, 2 * count), dtype=torch.float16).view(shape)


def test_attention_reaches_pages_past_two_billion_elements():
    layer, first = Layer(16, None, False), 2**31 // (2 * PAGE_SIZE * 16)
    expected, _ = layer.attend(0, 20)
    layer.buffers.cache = vast(1, first + len(layer.pages), 2, 1, PAGE_SIZE, 16)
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
    values, x = vast(33, 2**20, 64), random(0, 1, 64, dtype=torch.float16)
    values[-1, :64] = torch.eye(64)
    row = zeros(1, 64, dtype=torch.float16)
    rows.look_up(values, torch.tensor([32 * 2**20 + 5], device=gpu.DEVICE).int(), row, 1)
    assert row.nonzero().tolist() == [[0, 5]]
    counts, picks = zeros(33, dtype=torch.int32), zeros(33, 1, dtype=torch.int32)
    counts[-1] = 1
    weights = matmul.Weights(values, None, None, 64, False, 1)
    matmul.multiply(x, weights, row, 1, None, routes=matmul.Routes(counts, picks, 1))
    assert torch.equal(row, x)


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
