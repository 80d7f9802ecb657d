"""GGUF files against the checkpoints that they were made from, and against the gguf package."""

import dataclasses

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from lockstep import LLM, ModelError, SamplingParams
from lockstep.base import exact
from lockstep.base.disk_cache import DiskCache
from lockstep.base.options import EngineOptions
from lockstep.checkpoint.config import Config
from lockstep.checkpoint.files import open_model
from lockstep.checkpoint.gguf import read_gguf
from lockstep.checkpoint.gguf_header import read_header
from lockstep.checkpoint.gguf_names import choose_gguf
from lockstep.checkpoint.tensors import BLOCKS
from lockstep.graph.ops import Attend, Linear
from lockstep.loading.blueprint import read_blueprint
from lockstep.loading.gguf_generation import read_gguf_generation
from lockstep.models.gguf.graph import build_gguf_graph
from support import tiny, tiny_gguf
from support.oracle import ROUNDING
from support.serving import serve

IDS = tiny.token_ids(0, 150)
YARN_AMPLITUDE = 0.1 * exact.log(7) + 1


def scores(model, **options):
    with LLM(model, **options) as llm:
        return llm.score(IDS)[0].logprobs[1:]


def opened(path):
    return read_gguf(open_model(path, None, DiskCache()), path.name)


@pytest.fixture
def write(tiny_model, tmp_path):
    def write(variant="llama", name="model.gguf", **options):
        return tiny_gguf.save(tiny_model(variant), tmp_path / name, **options)

    return write


# These have settings that GGUF's converter does not write.
UNWRITABLE = {"llama-yarn-mscale", "gpt2-rescaled", "mistral", "qwen2-windowed"}
UNWRITABLE |= {"qwen3-moe-sparser", "gemma3-rescaled", "imagegpt", "smollm3-windowed", "qwen4"}
# In these it rounds or reorders something: see the next test, and those in models/.
INEXACT = {"llama-llama3", "qwen3.5", "qwen3.5-moe", "qwen3-next", "qwen4-exp"}
INEXACT |= {"granite-hybrid", "nemotron-h", "nemotron-moe"}


@pytest.mark.parametrize(
    "variant", [*sorted(tiny.VARIANTS.keys() - UNWRITABLE - INEXACT), tiny.MXFP4]
)
def test_a_file_gives_the_bits_of_its_checkpoint(tiny_model, write, variant):
    assert scores(write(variant)) == scores(tiny_model(variant))


def test_llama_3s_divisors_give_its_rope(tiny_model, write):
    options = {"activations": "f32", "kv_dtype": "f32"}
    expected = scores(tiny_model("llama-llama3"), **options)
    assert scores(write("llama-llama3"), **options) == pytest.approx(expected, abs=ROUNDING)


@pytest.mark.parametrize(
    ("variant", "metadata"),
    [
        ("llama-linear", {"rope.scale_linear": 3.0}),
        ("llama-linear", {"rope.scaling.factor": 3.0}),
        ("llama", {"rope.scaling.type": "none", "rope.scaling.factor": 3.0}),
        ("llama", {"expert_count": 0, "attention.causal": True, "rope.scaling.factor": 0.0}),
        ("llama", dict.fromkeys(["vocab_size", "attention.key_length", "rope.dimension_count"])),
    ],
)
def test_other_spellings_of_the_settings(tiny_model, write, variant, metadata):
    path = write(metadata={f"llama.{key}": value for key, value in metadata.items()})
    assert scores(path) == scores(tiny_model(variant))


def test_smollm3_without_a_pattern_has_no_rope_in_every_fourth_layer(tiny_model, write):
    path = write("smollm3", metadata={"smollm3.attention.rope_pattern": None})
    assert scores(path) == scores(tiny_model("smollm3"))


def test_the_factors_on_attention_are_applied(write):
    metadata = {"llama.rope.scaling.attn_factor": 3.0, "llama.attention.scale": 0.25}
    graph = build_gguf_graph(opened(write("llama-yarn", metadata=metadata)))
    assert (graph.ropes[0].amplitude, graph.all(Attend)[0].scale) == (3 * YARN_AMPLITUDE, 0.25)


def test_yarn_attn_factor_changes_nothing_as_in_llama_cpp(tiny_model, write):
    def with_factor(factor):
        return write("qwen3", metadata={"qwen3.rope.scaling.yarn_attn_factor": factor})

    assert scores(with_factor(0.878)) == scores(tiny_model("qwen3"))
    # Only where applying it would give other bits does the fingerprint say that it was not.
    for factor, is_said in [(0.878, True), (YARN_AMPLITUDE, False)]:
        source = read_blueprint(with_factor(factor), EngineOptions()).source
        assert bool(source.identity(source.graph)["config"]) == is_said


@pytest.mark.parametrize(
    ("variant", "options"),
    [("llama", {"tp": 2}), ("llama-tied-biased", {}), ("qwen2", {}), ("gpt-oss", {})],
)
def test_queries_keys_and_values_may_be_fused(tiny_model, write, variant, options):
    def fuse(tensors):
        for name in [name for name in tensors if ".attn_q." in name]:
            parts = [tensors.pop(name.replace("_q.", f"_{part}.")) for part in "qkv"]
            tensors[name.replace("_q.", "_qkv.")] = np.concatenate(parts)

    assert scores(write(variant, edit=fuse), **options) == scores(tiny_model(variant))


@pytest.mark.parametrize(
    ("variant", "metadata", "name"),
    [
        ("phi3-longrope", {"scaling.type": "longrope", "scaling.factor": 2.0}, "scaling.factor"),
        ("llama", {"scaling.factor": 0.0, "scale_linear": 2.0}, "scale_linear"),
        ("gemma3", {"scaling.attn_factor": 2.0}, "scaling.attn_factor"),
        ("gemma3", {"dimension_count": 12}, "dimension_count"),
    ],
)
def test_rope_that_llama_cpp_would_read_otherwise_is_refused(write, variant, metadata, name):
    prefix = variant.partition("-")[0]
    path = write(variant, metadata={f"{prefix}.rope.{key}": x for key, x in metadata.items()})
    with pytest.raises(ModelError, match=name):
        LLM(path)


def test_an_end_of_turn_that_is_typed_as_a_word_ends_the_answer_unseen(write):
    types = list(read_header(write())[0]["tokenizer.ggml.token_type"])
    types[tiny.END] = int(gguf.TokenType.NORMAL)
    with LLM(write(metadata={"tokenizer.ggml.token_type": types})) as llm:
        params = SamplingParams(max_tokens=3, logit_bias={tiny.END: 100})
        (answer,) = llm.chat([{"role": "user", "content": "x"}], params)
    assert (answer.text, answer.finish_reason) == ("", "stop")
    assert tiny.END in answer.prompt_token_ids


@pytest.mark.parametrize(
    ("settings", "handed_on"),
    [
        ({"xtc_probability": 0.5, "mirostat": 2}, {"xtc_probability", "mirostat"}),
        ({"sequence": "top_k", "penalty_last_n": 64}, {"sequence"}),
        ({"penalty_repeat": 1.5, "penalty_last_n": 64}, {"penalty_last_n"}),
        ({"xtc_probability": 0.0, "xtc_threshold": 0.2, "mirostat": 0, "mirostat_tau": 3.0}, set()),
    ],
)
def test_sampling_that_only_llama_cpp_has_keeps_its_name(settings, handed_on):
    metadata = Config("x.gguf", {f"general.sampling.{key}": x for key, x in settings.items()})
    keys = {key for key in read_gguf_generation(metadata, []).values if "." in key}
    assert keys == {f"general.sampling.{key}" for key in handed_on}


def test_a_split_model_is_found_from_any_of_its_files(tiny_model, write):
    first = write(split_max_tensors=8, small_first_shard=True)
    assert first.name == "model-00001-of-00004.gguf"
    last = first.with_name("model-00004-of-00004.gguf")
    assert scores(first) == scores(last) == scores(first.parent) == scores(tiny_model("llama"))


def test_a_file_needs_no_suffix_and_nothing_beside_it_counts(llm, write, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("another model's")
    (tmp_path / "generation_config.json").write_text('{"top_k": 1}')
    messages = [{"role": "user", "content": "The ferry <|end|> left"}]
    params = SamplingParams(max_tokens=8, seed=1)
    with LLM(write(name="sha256-0123", metadata={"general.alignment": 256})) as ours:
        (answer,), (expected,) = ours.chat(messages, params), llm.chat(messages, params)
    assert answer.prompt_token_ids == expected.prompt_token_ids
    assert (answer.token_ids, answer.text) == (expected.token_ids, expected.text)


def test_the_files_ends_of_text_and_sampling_defaults_apply(write):
    metadata = {
        "tokenizer.ggml.eot_token_id": tiny.END,
        "general.sampling.temp": 0.7,
        "general.sampling.top_k": 5,
    }
    with LLM(write(metadata=metadata)) as llm:
        forced = [SamplingParams(max_tokens=2, logit_bias={id: 100}) for id in range(3)]
        reasons = [answer.finish_reason for answer in llm.generate(["x"] * 3, forced)]
        assert reasons == ["stop", "length", "stop"]
        given = [{}, {"temperature": 0.7, "top_k": 5}, {"temperature": 1.0, "top_k": 0}]
        params = [SamplingParams(max_tokens=20, seed=1, **each) for each in given]
        default, same, plain = llm.generate(["x"] * 3, params)
        assert default.token_ids == same.token_ids != plain.token_ids


def test_the_fingerprint_covers_every_file_and_not_their_names(write):
    def fingerprint(name, **options):
        with LLM(write(name=name, split_max_tensors=8, **options)) as llm:
            return llm.fingerprint

    def change_last(tensors):
        next(reversed(tensors.values()))[0] += 1

    assert fingerprint("a.gguf") == fingerprint("b.gguf")
    assert fingerprint("a.gguf") != fingerprint("c.gguf", edit=change_last)
    assert fingerprint("a.gguf") != fingerprint("d.gguf", metadata={"llama.rope.freq_base": 9e3})


def test_a_file_drafts_for_a_folder(llm, tiny_model, write):
    params = SamplingParams(max_tokens=20, seed=1)
    with LLM(tiny_model("llama"), speculate=str(write())) as drafted:
        assert drafted.generate("x", params)[0].token_ids == llm.generate("x", params)[0].token_ids


def test_a_served_file_answers_as_its_checkpoint_does(server, write):
    def answers(server):
        messages = [{"role": "user", "content": "naïve <|start|>"}]
        chat = server.post("/v1/chat/completions", messages=messages, max_tokens=8, seed=1)
        tokens = server.post("/tokenize", inputs="naïve<|end|> sea")
        return chat.json()["choices"], tokens.json(), tokens.status_code

    with serve(write()) as ours:
        assert answers(ours) == (*answers(server)[:2], 200)


NAMES = [
    "m-Q4_0.gguf",
    "m-Q4_0_4_4.gguf",
    "m.q4_k_m.gguf",
    "m-Q4_K.gguf",
    "m-BF16.gguf",
    "m_f16.gguf",
    "mmproj-m-f16.gguf",
    "m-imatrix.gguf",
    "m-Q5_K_M-imatrix.gguf",
    "m-f16-Q8_0.gguf",
    "Q6_K/m-00001-of-00002.gguf",
    "Q6_K/m-00002-of-00002.gguf",
    "a-Q5_0.gguf",
    "b-Q5_0.gguf",
]


@pytest.fixture
def choose(tmp_path):
    (tmp_path / "Q6_K").mkdir()
    for name in NAMES:
        (tmp_path / name).touch()
    return lambda tag: choose_gguf(open_model(f"{tmp_path}{tag}", None, DiskCache()))


def test_a_tag_is_not_taken_for_a_part_of_another(choose):
    tags = ["q4_0", "Q4_0_4_4", "Q4_K_M", "Q4_K", "bf16", "F16", None, None, "Q5_K_M", "Q8_0"]
    tags += ["Q6_K", None, "a-Q5_0", "B-q5_0.gguf"]
    expected = {tag: name for tag, name in zip(tags, NAMES, strict=True) if tag}
    assert {tag: choose(f":{tag}") for tag in expected} == expected
    with pytest.raises(ModelError, match=r"2 GGUF files for 'Q5_0'.* a-Q5_0.gguf, b-Q5_0.gguf$"):
        choose(":Q5_0")


def test_each_choice_that_is_offered_gives_its_own_file(choose):
    with pytest.raises(ModelError, match="has 11 GGUF files") as caught:
        choose("")
    offered = str(caught.value).partition("one of ")[2].split(", ")
    assert len({choose(f":{tag}") for tag in offered}) == 11


def test_the_header_is_read_as_the_package_reads_it(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "all.gguf", "llama")
    for kind in set(gguf.GGUFValueType) - {gguf.GGUFValueType.ARRAY}:
        value = {"S": "naïve", "B": True, "F": -1.5, "I": -100, "U": 200}[kind.name[0]]
        writer.add_key_value(f"one.{kind.name}", value, kind)
        writer.add_key_value(f"many.{kind.name}", [value] * 3, gguf.GGUFValueType.ARRAY, kind)
    writer.add_tensor("cube", np.zeros((2, 3, 5), np.float16))
    writer.add_tensor("blocks", np.zeros((3, 68), np.uint8), raw_dtype=Type.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    (metadata, entries, _), theirs = read_header(path), gguf.GGUFReader(path)
    assert metadata == {k: f.contents() for k, f in theirs.fields.items() if "GGUF" not in k}
    assert {name: (e.dtype, e.shape[::-1], e.offset) for name, e in entries.items()} == {
        t.name: (t.tensor_type.name, tuple(t.shape), t.data_offset) for t in theirs.tensors
    }


@pytest.mark.parametrize("types", [list(BLOCKS)[::2], list(BLOCKS)[1::2]])
def test_blocks_are_handed_on_as_a_view_of_their_bytes(write, types):
    written = {}

    def encode(name, floats):
        kind = Type[types[len(written) % len(types)]]
        shape = gguf.quant_shape_to_byte_shape(floats.shape, kind)
        data = np.random.RandomState(len(written)).randint(0, 256, shape, np.uint8)
        written[name] = kind, data, floats.shape
        return kind, data

    tensors = opened(write("llama-blocks", encode=encode)).tensors
    assert len(written) >= len(types)
    for name, (kind, data, shape) in written.items():
        tensor = tensors.get(name, shape)
        assert (tensor.dtype, tensor.array.dtype) == (kind.name.lower(), np.uint8)
        assert np.array_equal(tensor.array, data)
        assert tensor.array.base is tensor.mapping


def test_some_parts_of_a_matrix_keep_their_order(write):
    qkv = build_gguf_graph(opened(write())).all(Linear)[0].matrix
    rest, start = dataclasses.replace(qkv, parts=qkv.parts[1:]), qkv.parts[0].num_outputs
    assert list(rest.output_order()[:4]) == [0, 14, 1, 15]
    assert np.array_equal(rest.output_order() + start, qkv.output_order()[start:])
