"""Each family and weight format against the CPU back end, and what the GPU refuses."""

import functools
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

from lockstep import LLM, ModelError, OptionError, SamplingParams
from lockstep.backends.cuda import memory, tiles
from lockstep.backends.cuda.device import Device
from lockstep.backends.cuda.team import Team
from lockstep.base.options import EngineOptions
from lockstep.cli import app
from lockstep.engine.memory.layout import CacheLayout
from lockstep.models.family import all_families
from support import effort, manual, quantizers, tiny, tiny_gguf
from support.gpu_models import on_gpu
from support.oracle import ROUNDING

# Past many pages, tiles of queries and keys, every window, LongRoPE's switch and a split of keys.
SPLIT = 256
LONG, SHORT = SPLIT + 14, 45
IDS = tiny.token_ids(0, LONG)
# These have each kind of attention, or a setting that only so long a prompt reaches.
NEED_LENGTH = {"phi3-longrope", "ministral3", "gpt-oss", "glm4-moe-lite", "qwen4", "qwen3.5"}
# The bias leaves one token to pick, and is not in the logprobs.
DECODING = SamplingParams(max_tokens=3, logit_bias={7: 100}, temperature=0, prompt_logprobs=0)


@pytest.fixture(autouse=True)
def short_splits(monkeypatch):
    """The small models' context would not reach a second split."""
    monkeypatch.setattr(tiles, "KEYS_PER_SPLIT", SPLIT)


@functools.cache
def scores(model, length=LONG, **options):
    """Returns the logprobs of a prompt that takes two steps, and of tokens decoded after it."""
    with LLM(model, **options | {"max_batch_tokens": length // SHORT * 32}) as llm:
        (answer,) = llm.generate([IDS[:length]], DECODING)
    return np.array([*answer.prompt_scores.logprobs[1:], *answer.logprobs])


# Between them: every op, activation and setting. Mistral is Llama with a window.
@pytest.mark.parametrize(
    "variant",
    [
        *("llama-tied-biased", "gpt2", "gpt2-rescaled", "imagegpt", "neox", "qwen2-windowed"),
        *("qwen3", "qwen3-moe-sparser", "gemma3", "phi3-longrope", "gpt-oss"),
        *("granite", "granite-moe", "smollm3-windowed", "qwen3.5", "qwen3-next"),
        *("gemma4", "gemma4-moe", "lfm2-moe", "lfm3"),
        *("nemotron-moe", "glm4-moe-lite", "qwen4", "qwen4-exp", "ministral3", "olmo3"),
        *("granite-hybrid", "muse-glimmer"),
    ],
)
def test_in_fp32_only_the_order_of_sums_differs(small_model, variant):
    model = small_model(variant, "float32")
    length = LONG if variant in NEED_LENGTH else effort.count(SHORT, LONG)
    ours = scores(model, length, **on_gpu(kv_dtype="f32"))
    assert np.abs(ours - scores(model, length, activations="f32", kv_dtype="f32")).max() < ROUNDING


@pytest.mark.parametrize(
    ("variant", "dtype", "precision"),
    [("llama", "float16", 2**-11), ("llama", "bfloat16", 2**-8), ("gpt-oss", "mxfp4", 2**-8)],
)
def test_16_bit_inputs_cost_what_their_precision_implies(small_model, variant, dtype, precision):
    model = small_model(variant, dtype)
    errors = np.abs(scores(model, **on_gpu()) - scores(model, activations="f32"))
    # Each of nine products adds about that relative error, to logits that spread over less than 1.
    assert precision / 20 < errors.mean() < precision * 3


@pytest.mark.parametrize("scheme", ["packed-asymmetric", "fp8-block"])
def test_quantised_safetensors_are_widened_to_16_bits(small_model, tmp_path, scheme):
    def narrow(tensors):
        tensors.update({name: x.bfloat16() for name, x in tensors.items()})

    quantized, plain = quantizers.save(small_model("llama", "bfloat16"), scheme, tmp_path)
    tiny.edit_weights(plain, narrow)
    with LLM(quantized, **on_gpu()) as ours, LLM(plain, **on_gpu()) as theirs:
        assert ours.score(IDS[:9])[0].logprobs == theirs.score(IDS[:9])[0].logprobs


def test_a_product_may_read_the_residual_stream_itself(tmp_path, monkeypatch):
    """With norms after each block, one result is needed both in fp32 and in the weights' type."""
    monkeypatch.setitem(all_families(), "exaone4", *manual.recipe("exaone4.py")["FAMILIES"])
    changes = {"model_type": "exaone4", "hidden_size": 48, "sliding_window": 9}
    model = tiny.save("llama", tmp_path, changes | {"sliding_window_pattern": 2})
    errors = np.abs(scores(model, **on_gpu()) - scores(model, activations="f32"))
    assert 2**-8 / 20 < errors.mean() < 2**-8 * 3  # as above


def test_a_gguf_file_gives_the_bits_of_its_checkpoint(small_model, tmp_path):
    folder = small_model("gpt-oss", "mxfp4")
    file = tiny_gguf.save(folder, tmp_path / "model.gguf")
    assert scores(file, **on_gpu()).tobytes() == scores(folder, **on_gpu()).tobytes()


def test_the_fingerprint_follows_the_device_its_architecture_and_triton(small_model, monkeypatch):
    def fingerprint(**options):
        with LLM(small_model("llama"), **options) as llm:
            return llm.fingerprint

    def as_another_card(device, *place):
        start(device, *place)
        device.architecture = "sm_100"

    seen, start = [fingerprint(), fingerprint(**on_gpu())], Device.__init__
    assert fingerprint(**on_gpu(max_batch_tokens=8)) == seen[1]
    monkeypatch.setattr(Device, "__init__", as_another_card)
    seen.append(fingerprint(**on_gpu()))
    monkeypatch.setattr("lockstep.backends.cuda.backend.triton", type("", (), {"__version__": "9"}))
    assert len({*seen, fingerprint(**on_gpu())}) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "tpu"}, "device must be .*cuda"),
        ({"quantize": "q4", "tp": 2}, "quantize q4 needs one card"),
        ({"isa": "scalar"}, "isa is for the CPU"),
        ({"tp": 7}, "at most 6 ranks"),
        ({"kv_cache_size": 100}, "must hold at least one page"),
        ({"kv_cache_size": "4000GiB"}, "does not fit: the GPU has room for"),
        ({"kv_cache_size": "16KiB", "max_context": 100}, "holds 64 tokens"),
    ],
)
def test_options_that_cannot_work_are_refused_at_the_start(small_model, options, message):
    with pytest.raises(OptionError, match=message):
        LLM(small_model("llama"), **on_gpu(**options))


def test_weights_that_do_not_fit_are_refused_before_they_are_read(small_model, monkeypatch):
    monkeypatch.setattr(Device, "free_bytes", lambda _: 1000)
    with pytest.raises(ModelError, match="the model needs at least"):
        LLM(small_model("llama"), **on_gpu())


def test_the_default_cache_takes_what_is_free_and_fits_again_after_a_restart(monkeypatch):
    def count_pages(free_bytes, page_bytes=2 << 20, num_spare=256, beside=None, **options):
        monkeypatch.setattr(Device, "free_bytes", lambda _: free_bytes)
        options = EngineOptions.parse({"device": "cuda"} | options)
        return memory.count_pages(
            page_bytes, num_spare, CacheLayout(16, 0), 4096, options, Team(), beside
        )

    monkeypatch.setattr(memory, "IS_INTERPRETED", False)
    monkeypatch.setattr(memory, "_RESERVED_BYTES", 3 << 29)
    count = count_pages(60 << 30)
    assert (count + 256) * (2 << 20) == 58 << 30
    assert count_pages((60 << 30) - (400 << 20), kv_cache_size=count * (2 << 20)) == count
    half = SimpleNamespace(cache=CacheLayout(16, count_pages(60 << 30, 2 << 20, 0, speculate="a")))
    assert half.cache.num_pages * (2 << 20) == 29 << 30
    assert count_pages(31 << 30, num_spare=0, beside=half) == half.cache.num_pages
    with pytest.raises(OptionError, match="the draft model's KV cache of 58"):
        count_pages(31 << 30, 4 << 20, 0, half)
    with pytest.raises(OptionError, match="does not fit: the GPU has room for 0"):
        count_pages(1 << 30)


def test_bench_gives_the_rates_alone(small_model):
    sizes = "--repeats=1 --prompt-tokens=1 --decode-tokens=1 --batch=1 --max-batch-tokens=16"
    arguments = [str(small_model("gpt2", "float32")), "--device=cuda", "--kv-cache-size=1MiB"]
    text = CliRunner().invoke(app, ["bench", *arguments, *sizes.split()]).stdout
    assert ": Triton " in text
    assert len(re.findall(r"\d\.\d +- +-\n", text)) == 3


def test_the_cpu_needs_neither_torch_nor_triton_and_the_gpu_says_how_to_get_them(small_model):
    code = """if True:
        import sys
        sys.modules["torch"] = sys.modules["triton"] = None
        from lockstep import LLM
        LLM(sys.argv[1]).score([5, 6])
        LLM(sys.argv[1], device="cuda")
    """
    command = [sys.executable, "-c", code, small_model("llama")]
    errors = subprocess.run(command, capture_output=True, text=True).stderr
    assert errors.endswith("device cuda needs torch; install Lockstep with its [cuda] extra\n")
