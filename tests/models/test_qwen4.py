"""Qwen4's n-gram table, which stays on disk, and the ends of its n-grams."""

import os
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import save_file

from lockstep import LLM, LockstepError, ModelError
from support import blocks, oracle, tiny, tiny_gguf
from support.oracle import ROUNDING
from support.scoring import IDS, scores

MODULE = "model.layers.2.ple.ple_embedding"
TABLE = f"{MODULE}.ngram_embedding"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return tiny.copy(tiny_model("qwen4-exp"), tmp_path / "model")


def take_table(tensors):
    return torch.cat([tensors.pop(f"{TABLE}.shard_{index}.weight") for index in range(4)])


def test_an_n_gram_does_not_reach_past_an_end_of_text(folder):
    ids = [*IDS[:9], tiny.EOS, *IDS[:5], tiny.EOS, tiny.EOS, 7, tiny.EOS, *IDS[:5]]
    with LLM(folder, activations="f32", kv_dtype="f32", max_batch_tokens=3) as llm:
        ours = llm.score(ids)[0].logprobs[1:]
    assert oracle.errors(oracle.load(folder), ids, ours).max() < ROUNDING


def test_the_table_may_be_one_tensor_and_in_fp8(folder, tmp_path):
    def to_fp8(tensors):
        tensors[f"{TABLE}.weight"] = (take_table(tensors) * 64).to(torch.float8_e4m3fn)
        tensors[f"{TABLE}.weight_scale"] = torch.tensor([1 / 32])

    def to_floats(tensors):
        scale = tensors.pop(f"{TABLE}.weight_scale")
        tensors[f"{TABLE}.weight"] = tensors[f"{TABLE}.weight"].float() * scale

    before = scores(folder)
    tiny.edit_weights(folder, to_fp8)
    narrow = scores(folder)
    tiny.edit_weights(folder, to_floats)
    assert scores(folder) == narrow != before


@pytest.mark.parametrize("name", ["iq4_nl", "q8_0", "q5_1"])
def test_a_ggufs_table_may_be_in_blocks(tmp_path, name):
    folder, kind = (
        tiny.save("qwen4-exp", tmp_path, {"ple_embed_dim": 4 * 96}),
        blocks.GGUF_TYPES[name],
    )
    rows = blocks.random_blocks(name, 512, 96, seed=0)

    def with_table(*table):
        def encode(tensor, _):
            return table if tensor.startswith("per_layer") else None

        return tiny_gguf.save(folder, tmp_path / f"{table[0].name}.gguf", encode)

    floats = gguf.GGMLQuantizationType.F32, gguf.dequantize(rows, kind)
    assert scores(with_table(kind, rows)) == scores(with_table(*floats))


def test_the_table_takes_no_memory_and_a_change_to_it_is_an_error(folder):
    def enlarge(tensors):
        table = take_table(tensors)
        large = torch.cat([table, table.new_zeros(1 << 20, table.shape[1])])
        save_file({f"{TABLE}.weight": large}, folder / "table.safetensors")

    expected = scores(folder)
    tiny.edit_weights(folder, enlarge)
    (folder / "model.safetensors").rename(folder / "rest.safetensors")
    files = {"a": "rest.safetensors", "b": "table.safetensors"}
    tiny.edit_json(folder / "model.safetensors.index.json", weight_map=files)
    with LLM(folder, activations="f32", kv_dtype="f32") as llm:
        assert llm.score(IDS)[0].logprobs[1:] == expected
        mapping = Path("/proc/self/smaps").read_text().partition(f"{folder}/table.")[2]
        assert int(mapping.partition("Rss:")[2].split()[0]) < 4096  # KiB, of 36 MiB
        os.truncate(folder / "table.safetensors", 1000)
        with pytest.raises(LockstepError, match=r"table\.safetensors has changed"):
            llm.score(IDS[::-1])


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("ngram_heads_offsets", [0, 0, 0, 500], "512 rows, too few"),
        ("ngram_heads_vocab_sizes", [7, 7, 0, 7], "too few"),
        ("layer_multipliers", [3, 5], "does not suit ngram_size"),
    ],
)
def test_a_hash_that_does_not_fit_the_table_is_refused(folder, name, values, message):
    tiny.edit_weights(folder, lambda x: x.update({f"{MODULE}.{name}": torch.tensor(values)}))
    with pytest.raises(ModelError, match=message):
        LLM(folder)


def test_a_table_without_rows_is_refused(folder):
    tiny.edit_weights(folder, lambda x: x.update({f"{TABLE}.shard_0.weight": torch.tensor(1.0)}))
    with pytest.raises(ModelError, match="must have rows of"):
        LLM(folder)
