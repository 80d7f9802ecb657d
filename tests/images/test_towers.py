"""Each family that reads images, against transformers. And models that cannot, which say why."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont

from lockstep import LLM, GenerationError, RequestError, SamplingParams
from lockstep.backends.cpu import backend
from lockstep.base.options import EngineOptions
from lockstep.loading import blueprint
from support import blocks, effort, oracle, tiny, tiny_vision
from support.bits import bits
from support.tiny_vision import asking, draw

PARAMS = SamplingParams(max_tokens=6, temperature=1, seed=1, logprobs=420, ignore_eos=True)
TEXT = [{"role": "user", "content": "The old mill stood by the river"}]


@pytest.mark.parametrize("variant", tiny_vision.VARIANTS)
def test_a_chat_with_two_images_matches_transformers(tiny_vlm, variant):
    folder, messages = tiny_vlm(variant), asking("See ", draw(), " and\n", draw(20, 131, 1), "?")
    with LLM(folder, activations="f32", kv_dtype="f32") as llm:
        (answer,) = llm.chat(messages, PARAMS)
    ids, inputs = tiny_vision.reference_inputs(variant, folder, messages)
    assert answer.prompt_token_ids == ids
    expected = tiny_vision.reference_logprobs(folder, ids + answer.token_ids[:-1], inputs)
    actual = [[row[id] for id in range(420)] for row in answer.top_logprobs]
    assert np.abs(actual - expected[len(ids) - 1 :]).max() < oracle.ROUNDING


@pytest.mark.parametrize("variant", ["smolvlm", "qwen3-vl", "gemma4"])
def test_odd_shapes_get_the_processors_tokens(tiny_vlm, variant):
    sizes = [(1, 1), (2, 390), (399, 2), (40, 40), (41, 39), (300, 301)]
    sizes += np.random.RandomState(0).randint(4, 500, (effort.count(2, 200), 2)).tolist()
    with LLM(tiny_vlm(variant), max_context=1500) as llm:
        for size in sizes:
            messages = asking(Image.new("RGB", tuple(size)))
            ids, _ = tiny_vision.reference_inputs(variant, tiny_vlm(variant), messages)
            assert llm.tokenize_chat(messages) == ids, size


@pytest.mark.skipif(not effort.is_thorough, reason="it takes half a gigabyte and a minute")
def test_smolvlm_reads_a_word_as_transformers_does():
    folder = "HuggingFaceTB/SmolVLM-256M-Instruct"
    image = Image.new("RGB", (640, 480), "white")
    ImageDraw.Draw(image).text((120, 180), "RIVER", "navy", ImageFont.load_default(120))
    messages = asking(image, "What does the text say?")
    with LLM(folder, activations="f32", kv_dtype="f32") as llm:
        (answer,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=8))
    assert "river" in answer.text.lower()

    processor = transformers.AutoProcessor.from_pretrained(folder)
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[[image]], return_tensors="pt")
    ids = inputs.pop("input_ids")[0].tolist()
    assert answer.prompt_token_ids == ids
    del inputs["attention_mask"]
    rows = tiny_vision.reference_logprobs(folder, ids + answer.token_ids[:-1], dict(inputs))
    expected = rows[range(len(ids) - 1, len(rows)), answer.token_ids]
    assert np.abs(expected - answer.logprobs).max() < oracle.ROUNDING


@pytest.mark.parametrize("variant", ["qwen3.5", "gemma3", "gemma4-both-ways"])
def test_text_keeps_its_fingerprint_and_bits_and_loads_no_tower(
    tiny_vlm, tmp_path, variant, monkeypatch
):
    monkeypatch.delattr(backend, "CpuTower")
    blind = tiny.copy(tiny_vlm(variant), tmp_path / "model")
    (blind / "preprocessor_config.json").unlink()
    with LLM(tiny_vlm(variant), quantize="q4") as llm, LLM(blind, quantize="q4") as text_only:
        assert llm.fingerprint == text_only.fingerprint
        assert bits(llm.chat(TEXT, PARAMS)) == bits(text_only.chat(TEXT, PARAMS))
        with pytest.raises(RequestError, match=r"is an image, and .* no preprocessor_config\.json"):
            text_only.chat(asking(draw()))


def test_the_processors_settings_are_under_the_fingerprint_or_refused(tiny_vlm, tmp_path):
    new, old = (tiny.copy(tiny_vlm(x), tmp_path / x) for x in ("smolvlm", "gemma3"))
    for folder in (new, old):
        tiny.edit_json(folder / "preprocessor_config.json", resample=3)
    with LLM(new) as edited, LLM(tiny_vlm("smolvlm")) as original:
        assert edited.fingerprint != original.fingerprint
    with LLM(old) as llm, pytest.raises(RequestError, match="sets filter to bicubic"):
        llm.chat(asking(draw()))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors, name: tensors.pop(name), "lack model.vision_model.post_layernorm.bias"),
        (lambda tensors, name: tensors[name].fill_(torch.nan), "gave a NaN"),
    ],
)
def test_a_damaged_tower_fails_only_requests_with_images(tiny_vlm, tmp_path, change, cause):
    folder = tiny.copy(tiny_vlm("smolvlm"), tmp_path / "model")
    tiny.edit_weights(folder, lambda x: change(x, "model.vision_model.post_layernorm.bias"))
    with LLM(folder) as llm:
        with pytest.raises(GenerationError, match=cause):
            llm.chat(asking(draw()), PARAMS)
        assert len(llm.chat(TEXT, PARAMS)[0].token_ids) == 6


def test_a_tower_is_read_from_a_deleted_file_but_not_from_a_changed_one(tiny_vlm, tmp_path):
    folders = [tiny.copy(tiny_vlm("smolvlm"), tmp_path / x) for x in ("deleted", "emptied")]
    with LLM(tiny_vlm("smolvlm")) as usual, LLM(folders[0]) as deleted, LLM(folders[1]) as emptied:
        (folders[0] / "model.safetensors").unlink()
        (folders[1] / "model.safetensors").write_bytes(b"")
        messages = asking(draw())
        assert bits(deleted.chat(messages, PARAMS)) == bits(usual.chat(messages, PARAMS))
        with pytest.raises(GenerationError, match="has changed since the model was loaded"):
            emptied.chat(messages, PARAMS)


def test_a_gpu_takes_the_text_model_under_the_same_fingerprint(tiny_vlm, monkeypatch):
    monkeypatch.setattr(blueprint.cuda_limits, "check_supported", lambda *_: None)
    cpu, gpu = (
        blueprint.read_blueprint(tiny_vlm("qwen3-vl"), EngineOptions(device=x, quantize="q8"))
        for x in ("cpu", "cuda")
    )
    assert cpu.identity({}) == gpu.identity({})
    assert (gpu.graph.tower, gpu.source.sight.tiling) == (None, None)
    assert "--device cpu" in gpu.source.sight.why_not


def test_text_models_and_gguf_files_refuse_an_image(llm, tiny_model):
    with pytest.raises(RequestError, match="is an image, and this model reads only text"):
        llm.chat(asking(draw()))
    with (
        LLM(tiny_model(next(iter(blocks.MIXES)))) as gguf,
        pytest.raises(RequestError, match="GGUF"),
    ):
        gguf.chat(asking(draw()))
