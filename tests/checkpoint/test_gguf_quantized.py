"""Whole models in GGUF's quantised types. test_formats.py has each type by itself."""

import shutil

import gguf
import numpy as np
import pytest

from lockstep import LLM, OptionError, SamplingParams
from lockstep.base.options import EngineOptions
from lockstep.loading.model import load
from support import blocks, tiny, tiny_gguf
from support.bits import bits


def logprobs_of(model):
    with LLM(model) as llm:
        return np.array(llm.score(tiny.token_ids(0, 300))[0].logprobs[1:])


@pytest.mark.parametrize("name", blocks.MIXES)
def test_a_mixed_file_differs_from_its_expansion_by_8_bit_activations(tiny_model, tmp_path, name):
    expanded = blocks.save_mixed(tiny_model("llama-blocks"), tmp_path / name, expanded=True)
    error = np.abs(logprobs_of(tiny_model(name)) - logprobs_of(expanded)).mean()
    # The bounds that test_families.py sets for that precision.
    assert 2**-7 / 20 < error < 2**-7 * 10


def test_the_weights_stay_packed(tiny_model):
    path = tiny_model("mixed.gguf")
    stored = sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)
    # Columns are padded to whole panels, and the 6-bit factors of Q4_K and Q5_K take a byte each.
    assert load(path, EngineOptions())[1].weight_bytes < 1.02 * stored


def test_a_quantised_file_is_not_rounded_again(tiny_model):
    with pytest.raises(OptionError, match=r"mixed\.gguf is quantised already"):
        LLM(tiny_model("mixed.gguf"), quantize="q4")
    with pytest.raises(OptionError, match="quantised already, so leave out activations"):
        LLM(tiny_model("mixed.gguf"), activations="bf16")


@pytest.mark.parametrize("quantize", ["q8", "q4"])
def test_a_file_of_floats_is_quantised_as_its_original_is(tiny_model, tmp_path, quantize):
    results = []
    for model in tiny_model("llama"), tiny_gguf.save(tiny_model("llama"), tmp_path / "bf16.gguf"):
        with LLM(model, quantize=quantize) as llm:
            results.append(bits(llm.score(tiny.token_ids(0, 40))[0].logprobs))
    assert results[0] == results[1]


def test_a_quantised_file_can_draft(tiny_model, tmp_path):
    folder = tiny_model("llama-blocks")
    q8_0 = tiny_gguf.as_type(gguf.GGMLQuantizationType.Q8_0)
    params = SamplingParams(max_tokens=40, temperature=0, ignore_eos=True)
    answers = []
    for draft in None, tiny_gguf.save(folder, tmp_path / "draft.gguf", q8_0):
        with LLM(folder, speculate=draft) as llm:
            answers.append(llm.generate([5, 6, 7], params)[0])
    assert bits(answers[0].logprobs) == bits(answers[1].logprobs)


def test_a_folder_from_a_mac_loads_and_says_what_it_multiplies(tiny_model, tmp_path):
    shutil.copy(tiny_model("mixed.gguf"), tmp_path / "M-Q5_0.GGUF")
    (tmp_path / "._M-Q5_0.gguf").write_bytes(bytes(4096))
    assert load(tmp_path, EngineOptions())[1].multiplies == "q5_0 weights by 8-bit activations"
