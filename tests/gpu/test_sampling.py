"""The Triton sampler against the native one, and against itself in other batches."""

import math
import random
import weakref
from array import array
from dataclasses import fields, replace

import msgspec
import numpy as np
import pytest
import torch

from lockstep import _native
from lockstep.backends.cpu.sampler import native_options
from lockstep.backends.cuda.sampling import rows
from lockstep.backends.cuda.sampling.sampler import Sampler
from lockstep.engine.plan import Segment
from lockstep.engine.request import Sampling
from support import cards, effort, gpu, tensor_cores  # noqa: F401
from support.bits import bits

VOCAB_SIZE = 4500  # three blocks, the last one short
# An fp32 weight is off by about 2^-23 * (1 + |its log|), the total by no more than its terms, and
# the logprob is rounded once more. The reference is in fp64.
TOLERANCE = {"rel": 2**-22, "abs": 2e-6}
NUM_CASES = 40 if gpu.INTERPRETED else 2000

CHOICES = {
    "barred_pairs": [((3, 1), (5, 2), (3, 4), (5, 0))],
    "logit_bias": [((0, -3.0), (7, 2.5), (4400, 9.0))],
    "repetition_penalty": [0.7, 1.8],
    "frequency_penalty": [-0.2, 0.4],
    "presence_penalty": [1.5],
    "share_penalty": [6.0],
    "stop_token_ids": [(1, 6)],
    "min_tokens": [4, 50],
    "temperature": [0, 0.3, 3],
    "top_k": [1, 6, 1500, 10**6],
    "top_p": [0.3, 0.9],
    "top_p_decay": [0.9],
    "top_p_floor": [0.5],
    "top_p_exceeds": [True],
    "top_p_min_tokens": [9],
    "min_p": [0.02, 1],
    "typical_p": [0.6],
    "seed": [2**64 - 1],
    "choice_index": [3],
    "num_prompt_tokens": [5],
    "num_alternatives": [1, 3],
    "processed_logprobs": [True],
}


def random_logits(seed, size=VOCAB_SIZE):
    """Returns logits with ties, in which the ids that histories and options name are likely."""
    logits = np.random.RandomState(seed).normal(-2, 2, size).round(2).astype(np.float32)
    logits[:8] += 8
    return logits


def pick(sampling, tokens=(4, 3), allowed=None):
    segment = Segment(array("i", tokens), [], len(tokens) - 1, len(tokens), 0, sampling=sampling)
    if allowed is not None:
        padded = np.pad(allowed, (0, -len(allowed) % 32))
        segment.masks = np.packbits(padded, bitorder="little").view(np.uint32)[None]
    return segment


def score(token_id, num_alternatives=0):
    return Segment(array("i", [3, token_id]), [], 0, 1, 0, range(1, 2), num_alternatives)


def random_case(seed):
    rng = random.Random(seed)
    options = {name: rng.choice(values) for name, values in CHOICES.items() if rng.random() < 0.35}
    sampling = replace(Sampling(temperature=1, seed=seed), **options)
    allowed = np.random.RandomState(seed).rand(VOCAB_SIZE) < 0.6 if seed % 4 == 0 else None
    return pick(sampling, rng.choices(range(8), k=rng.randint(5, 14)), allowed)


def start(sampler, segments, logits, skips=True, num_padding_rows=0):
    fed = [s.tokens[i] for s in segments for i in range(s.stop - s.num_results, s.stop)]
    logits = np.pad(logits, ((0, num_padding_rows), (0, 0)), constant_values=np.nan)
    batch = sampler.load(sampler.describe(segments))
    sampler.launch(
        torch.tensor(logits, dtype=torch.float32, device=gpu.DEVICE),
        torch.tensor(fed + [0] * num_padding_rows, dtype=torch.int32, device=gpu.DEVICE),
        batch if skips else None,
    )
    batch.download()
    return batch


def sample(segments, logits, vocab_size=None):
    sampler = Sampler(vocab_size or len(logits[0]), len(logits), gpu.DEVICE)
    return start(sampler, segments, logits).scores()


def native_pick(segment, logits, method="pick"):
    """Samples on the CPU, which leaves the logits adjusted."""
    if segment.masks is not None:
        allowed = np.unpackbits(segment.masks[0].view(np.uint8), bitorder="little")
        logits[allowed[: len(logits)] == 0] = -np.inf
    sampler = _native.Sampler(_native.available_isas()[-1], len(logits))
    return getattr(sampler, method)(logits, segment.tokens, native_options(segment.sampling))


def assert_scored(result, logits, num_alternatives):
    logprobs = torch.tensor(logits).double().log_softmax(0).tolist()
    best = np.argsort(-logits, kind="stable")[:num_alternatives]
    assert [token_id for token_id, _ in result.alternatives] == best.tolist()
    for token_id, logprob in (result[:2], *result.alternatives):
        assert logprob == pytest.approx(logprobs[token_id], **TOLERANCE)


@pytest.fixture(scope="module")
def mixed():
    """Returns segments with all kinds of options, their logits, and their results as a batch."""
    segments = [random_case(seed) for seed in range(NUM_CASES)]
    logits = [random_logits(seed) for seed in range(NUM_CASES)]
    return segments, logits, sample(segments, logits)


def test_the_cases_have_every_option():
    assert list(CHOICES) == [field.name for field in fields(Sampling)]


def test_tokens_are_the_native_samplers_and_logprobs_the_models_own(mixed):
    for segment, logits, result in zip(*mixed, strict=True):
        sampling, own = segment.sampling, logits.copy()
        assert result.token_id == native_pick(segment, logits.copy()), sampling
        if not sampling.processed_logprobs:
            own[[b for a, b in sampling.barred_pairs if a == segment.tokens[-1]]] = -np.inf
            assert_scored(result, own, sampling.num_alternatives)


def test_logprobs_have_the_native_samplers_bits(mixed):
    for segment, logits, result in zip(*mixed, strict=True):
        if segment.masks is None or segment.sampling.processed_logprobs:
            picked, alternatives = native_pick(segment, logits.copy(), "sample")
            assert bits(result) == bits([*picked, alternatives]), segment.sampling


def test_a_row_has_the_same_bits_in_any_batch(mixed):
    segments, logits, results = mixed
    sampler = Sampler(VOCAB_SIZE, 8, gpu.DEVICE)
    groups = [[7, 3, 12, 0, 9], [5], [1], [12, 2]]
    batches = [
        start(sampler, [segments[i] for i in group], [logits[i] for i in group], skips, padding)
        for group, skips, padding in zip(groups, [1, 0, 1, 0], [0, 3, 0, 1], strict=True)
    ]
    for group, batch in zip(groups, batches, strict=True):
        assert bits(batch.scores()) == bits([results[i] for i in group])


def test_only_the_last_batch_keeps_its_rows_tokens_on_the_device():
    sampler = Sampler(VOCAB_SIZE, 1, gpu.DEVICE)
    rows = sampler.describe([pick(Sampling(repetition_penalty=2))])
    first = sampler.load(rows)
    held = weakref.ref(first._extras)
    sampler.load(rows)
    assert held() is None


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_token_that_the_generation_config_bans_is_not_picked(temperature):
    logits = random_logits(0)
    logits[7] = logits.max() + 50
    segment = pick(Sampling(temperature=temperature, logit_bias=((7, -np.inf),)))
    (alone,) = sample([segment], [logits])
    assert 7 != alone.token_id == native_pick(segment, logits.copy())
    assert bits(sample([pick(Sampling()), segment], [logits] * 2)[1]) == bits(alone)


def test_scoring_a_token_gives_the_bits_of_picking_it():
    logits = [random_logits(0)]
    picked = sample([pick(Sampling(temperature=2, top_k=40, num_alternatives=4))], logits)
    assert bits(sample([score(picked[0].token_id, 4)], logits)) == bits(picked)


def test_processed_logprobs_follow_the_native_adjustments():
    sampling = Sampling(
        logit_bias=((0, 2.0), (3, -1.0), (3, 0.5)),
        repetition_penalty=1.3,
        frequency_penalty=0.01,
        presence_penalty=0.7,
        share_penalty=3,
        stop_token_ids=(4, 4),
        min_tokens=2000,
        temperature=0.5,
        num_prompt_tokens=700,
        num_alternatives=12,
        processed_logprobs=True,
    )
    tokens = [7] * 5 + random.Random(0).choices(range(6), k=1500) + [9]
    segment, logits = pick(sampling, tokens, np.arange(12) != 10), random_logits(0, 12)
    (result,) = sample([segment], [logits])
    native_pick(segment, logits, "adjust")
    assert_scored(result, logits / 0.5, 10)


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 7},
        {"top_p": 0.6},
        {"top_p": 0.01, "top_p_min_tokens": 5},
        {"top_p": 0.01, "top_p_min_tokens": 5, "top_k": 3},
        {"top_p_decay": 0.8, "top_p_floor": 0.1},
        {"min_p": 0.3},
        {"typical_p": 0.4},
        {"top_k": 20, "top_p": 0.9, "min_p": 0.2, "typical_p": 0.8},
    ],
    ids=str,
)
def test_truncation_keeps_the_tokens_that_the_native_sampler_can_draw(options):
    sampling = Sampling(temperature=1.5, num_alternatives=24, processed_logprobs=True, **options)
    logits = np.full(VOCAB_SIZE, -25, np.float32)
    logits[::150] = np.random.RandomState(0).normal(0, 1.5, 30).round(1)
    (result,) = sample([pick(sampling)], [logits])
    # The least likely that is kept has 1 in 50, so 1,000 draws miss it once in 10^8.
    drawn = [native_pick(pick(replace(sampling, seed=s)), logits.copy()) for s in range(1000)]
    kept = np.where(np.isin(np.arange(VOCAB_SIZE), drawn), logits, -np.inf)
    assert_scored(result, kept.astype(np.float64) / 1.5, len(set(drawn)))


@pytest.mark.parametrize(
    ("options", "num_kept"),
    [
        ({"top_k": 3}, 3),
        ({"top_p": 3 / 256}, 3),
        ({"top_p": 3 / 256, "top_p_exceeds": True}, 4),
        ({"top_p": 1e-300}, 1),
        ({"typical_p": 2 / 256}, 2),
    ],
    ids=str,
)
def test_ties_go_to_the_lowest_ids(options, num_kept):
    logits = [-np.inf] * 2046 + [-0.0, 0.0] * 128
    sampling = Sampling(temperature=1, num_alternatives=5, processed_logprobs=True, **options)
    greedy, drawn = sample([pick(Sampling()), pick(sampling)], [logits] * 2)
    assert greedy.token_id == 2046
    assert [token_id for token_id, _ in drawn.alternatives] == list(range(2046, 2046 + num_kept))


def test_a_tiny_temperature_is_greedy():
    segments = [pick(Sampling(temperature=t)) for t in (1e-6, 1e-42, 1e-300)]
    assert [s.token_id for s in sample(segments, [[0] * 30 + [1e-3, -1e30]] * 3)] == [30] * 3


@pytest.mark.parametrize("fault", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_row_that_is_no_distribution_gives_nan_and_an_id_that_can_be_fed(fault):
    logits = np.full(2100, fault if fault == -np.inf else 0.5)
    logits[2099] = fault
    noisy = Sampling(temperature=1, num_alternatives=2, processed_logprobs=True)
    truncated = replace(noisy, top_k=5, top_p=0.5, typical_p=0.5)
    for result in sample([score(9, 2), *map(pick, [Sampling(), noisy, truncated])], [logits] * 4):
        assert math.isnan(result.logprob)
        assert (result.token_id, result.alternatives) == (0, ())


def test_a_mask_that_allows_nothing_gives_nan():
    assert math.isnan(sample([pick(Sampling(), allowed=[False] * 9)], [[1.0] * 9])[0].logprob)


def test_ids_without_a_logit_are_impossible():
    logits = random_logits(0, 10)
    biased = pick(Sampling(logit_bias=((12, 100),)), [12])
    scored, picked = sample([score(11, 99), biased], [logits] * 2, vocab_size=14)
    assert_scored(scored, np.pad(logits, (0, 4), constant_values=-np.inf), 14)
    assert picked.token_id == logits.argmax()


def test_each_draft_is_picked_as_if_it_were_the_next_token():
    sampling = Sampling(temperature=9, frequency_penalty=1, top_p_decay=0.9, num_prompt_tokens=2)
    sampler, logits = Sampler(64, 3, gpu.DEVICE), [random_logits(i, 64) for i in range(3)]
    allowed = np.random.RandomState(0).rand(3, 64) < 0.7
    for tokens in ([1, 2, 3, 4, 5], [1, 2, 3, 6, 7, 8], [9, 2, 3, 6]):  # the options are shared
        steps = [pick(sampling, tokens[: len(tokens) - 2 + i], allowed[i]) for i in range(3)]
        masks = np.concatenate([step.masks for step in steps])
        drafted = msgspec.structs.replace(steps[2], num_drafts=2, masks=masks)
        picks = [s.token_id for s in start(sampler, [drafted], logits).scores()]
        assert picks == list(map(native_pick, steps, np.array(logits)))


def test_a_step_can_be_sampled_before_the_host_has_seen_the_last(monkeypatch):
    sampling = Sampling(temperature=9, presence_penalty=2, num_prompt_tokens=50)
    sampler, logits = Sampler(64, 1, gpu.DEVICE), random_logits(0, 64)
    tokens = array("i", range(50))
    batch = start(sampler, [Segment(tokens, [], 49, 50, 0, sampling=sampling)], [logits])
    mix, mixed_in = rows._mix, []
    monkeypatch.setattr(rows, "_mix", lambda x: mixed_in.append(x) or mix(x))
    for stop in range(51, 55):
        segment = Segment(tokens, [], stop - 1, stop, 0, sampling=sampling)
        last, batch = batch, sampler.load(sampler.describe([segment]))
        sampler.launch(torch.tensor(logits[None], device=gpu.DEVICE), sampler.tokens.clone(), batch)
        batch.download()
        expected = native_pick(pick(sampling, tokens), logits.copy())
        tokens.append(last.scores()[0].token_id)
        assert tokens[-1] == expected
    assert len(mixed_in) == 4  # the history is hashed once


@pytest.mark.parametrize(
    ("segment", "message"),
    [
        (score(64), "outside the vocabulary"),
        (pick(Sampling(logit_bias=((-1, 1.0),))), "outside the vocabulary"),
        (pick(Sampling(stop_token_ids=(64,))), "outside the vocabulary"),
        (pick(Sampling(), allowed=[True] * 32), "a mask of the vocabulary's size"),
    ],
)
def test_what_would_reach_outside_a_buffer_is_refused(segment, message):
    with pytest.raises(ValueError, match=message):
        Sampler(64, 1, gpu.DEVICE).describe([segment])


def test_a_vocabulary_of_many_blocks():
    logits = random_logits(0, 17_000 if gpu.INTERPRETED else 201_088)
    segment = pick(Sampling(temperature=1, top_p=0.5, num_alternatives=20))
    (result,) = sample([segment], [logits])
    assert result.token_id == native_pick(segment, logits.copy())
    assert_scored(result, logits, 20)


@pytest.mark.parametrize("capability", cards.SHARED_BYTES if effort.is_thorough else [90])
def test_the_kernels_compile_with_exact_rounding_and_no_float_atomics(capability):
    def launch_all():
        for num_rows in (1, 3, 16):
            logits = torch.empty(num_rows, 128_256, device=gpu.DEVICE)
            fed = torch.empty(num_rows, dtype=torch.int32, device=gpu.DEVICE)
            Sampler(128_256, num_rows, gpu.DEVICE).launch(logits, fed)

    kernels = gpu.compile_for(capability, launch_all)
    assert len(kernels) == len({kernel.name for kernel in kernels})  # one for every batch size
    for kernel in kernels:
        atomics = [line for line in kernel.ptx.splitlines() if "atom." in line or "red." in line]
        assert not [line for line in atomics if "add.f" in line], kernel.name
        assert not kernel.inexact_instructions, kernel.name


@gpu.needs_gpu
def test_one_graph_serves_any_rows(mixed):
    segments, all_logits, results = mixed
    sampler = Sampler(VOCAB_SIZE, 256, gpu.DEVICE)
    logits = torch.zeros(256, VOCAB_SIZE, device=gpu.DEVICE)
    fed = torch.zeros(256, dtype=torch.int32, device=gpu.DEVICE)
    sampler.launch(logits, fed)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        sampler.launch(logits, fed)
    for first, count in [(0, 256), (300, 1), (400, 77)]:
        part = slice(first, first + count)
        logits[:count] = torch.tensor(np.array(all_logits[part]))
        fed[:count] = torch.tensor([segment.tokens[-1] for segment in segments[part]])
        batch = sampler.load(sampler.describe(segments[part]))
        graph.replay()
        batch.download()
        assert bits(batch.scores()) == bits(results[part])
