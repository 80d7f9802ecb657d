"""Several processes, each with a share of the weights, against one. Bit for bit."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep import (
    LLM,
    GenerationError,
    LockstepError,
    ModelError,
    OptionError,
    SamplingParams,
)
from lockstep.base import machine
from lockstep.base.options import EngineOptions
from lockstep.checkpoint.config import Config
from lockstep.graph.ops import Attend, Linear
from lockstep.graph.passes import prepare
from lockstep.graph.sharding import shard
from lockstep.loading.model import load
from lockstep.models.family import build_graph
from support import oracle, tiny
from support.bits import ARITHMETIC, bits
from support.serving import eventually, serve

PROMPTS = [tiny.token_ids(0, 530), tiny.token_ids(1, 3), [404, 0, 200]]
PARAMS = SamplingParams(max_tokens=12, seed=3, n=2, logprobs=2, prompt_logprobs=1)


def answers(model, **options):
    with LLM(model, **options) as llm:
        beams = llm.beam_search(PROMPTS[1], 3, max_tokens=20)  # they copy pages
        return bits([llm.fingerprint, llm.generate(PROMPTS, PARAMS), beams])


def is_rank(process):
    try:
        return "lockstep.loading.ranks" in process.cmdline()
    except psutil.NoSuchProcess:
        return False


def ranks():
    return list(filter(is_rank, psutil.Process().children(recursive=True)))


@pytest.mark.parametrize(
    ("variant", "arithmetic", "tp"),
    [
        ("llama", "bf16x2", 2),
        ("llama", "q4", 3),  # more ranks than KV heads
        ("llama-tied-biased", "q4", 2),
        ("mixed.gguf", "stored", 3),
        ("small-types.gguf", "stored", 2),
        ("gpt2", "q8", 2),  # 3 heads
        ("imagegpt", "q4", 2),  # its head has a row less than its embedding
        ("neox", "stored", 2),
        ("mistral", "stored", 2),
        ("qwen2-windowed", "stored", 2),
        ("qwen3-moe", "q4", 3),
        ("gemma3", "stored", 2),
        ("granite-moe", "q4", 2),
        ("gemma4", "q4", 3),
        ("gemma4-moe", "stored", 2),
        ("lfm2-moe", "q4", 2),
        ("lfm3", "stored", 3),
        ("nemotron-moe", "q8", 2),
        ("glm4-moe-lite", "q4", 3),
        ("qwen4-exp", "q4", 2),
        ("olmo3", "stored", 3),
        ("granite-hybrid", "stored", 2),
        ("qwen4", "stored", 2),
        ("ministral3", "q8", 2),
        ("muse-glimmer", "q8 cache", 2),
        ("qwen3.5-moe", "q4", 2),
        ("qwen3-next", "stored", 4),
        ("smollm3-windowed", "q8", 3),
        ("phi3-longrope", "q8", 2),
        ("gpt-oss", "stored", 2),
        (tiny.MXFP4, "stored", 5),
    ],
)
def test_ranks_give_the_bits_of_one_process(tiny_model, variant, arithmetic, tp):
    model, options = tiny_model(variant), ARITHMETIC[arithmetic]
    assert answers(model, tp=tp, max_batch_tokens=100, **options) == answers(model, **options)
    assert not ranks()


def test_a_step_larger_than_the_shared_memory_passes_in_parts(tiny_model):
    prompts = [tiny.token_ids(seed, 690) for seed in range(15)]
    results = []
    for options in ({}, {"tp": 2, "threads": 4, "max_batch_tokens": 65536}):
        with LLM(tiny_model("llama"), **options) as llm:
            results.append(bits(llm.score(prompts)))
    assert results[0] == results[1]


def test_a_draft_model_and_a_grammar_work_beside_ranks(llm, tiny_model):
    params = SamplingParams(max_tokens=30, seed=1, regex="[a-z ]+")
    with LLM(tiny_model("llama"), tp=2, speculate=tiny_model("llama")) as shared:
        assert bits(shared.generate("The tide", params)) == bits(llm.generate("The tide", params))


def test_one_ranks_cache_miss_has_all_calibrate_again(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_CACHE_DIR", str(tmp_path))
    expected = answers(tiny_model("llama"), tp=2, quantize="q4")
    max(tmp_path.iterdir(), key=lambda path: path.stat().st_size).unlink()
    assert answers(tiny_model("llama"), tp=2, quantize="q4") == expected


@pytest.mark.parametrize(("model", "sizes"), [(oracle.PYTHIA, [2, 3]), (oracle.SMOLLM, [2])])
def test_published_models_give_the_same_tgi_details(model, sizes):
    def details(tp):
        with serve(model, tp=tp) as server, ThreadPoolExecutor(4) as pool:

            def ask(index):
                options = {"max_new_tokens": 10, "seed": index, "do_sample": index > 0}
                options |= {"details": True, "decoder_input_details": True, "top_n_tokens": 2}
                inputs = tiny.PROSE[: 30 + 50 * index]
                return server.post("/generate", inputs=inputs, parameters=options).json()["details"]

            return list(pool.map(ask, range(4)))

    assert [details(tp) for tp in sizes] == [details(1)] * len(sizes)


@given(st.integers(1, 9), st.integers(1, 9), st.data())
def test_every_head_and_column_has_one_owner(num_kv_heads, group, data):
    num_heads = num_kv_heads * group
    size = data.draw(st.integers(1, num_heads))
    sizes = {"hidden_size": 100, "intermediate_size": 9001, "vocab_size": 50000, "head_dim": 2}
    sizes |= {"num_attention_heads": num_heads, "num_key_value_heads": num_kv_heads}
    graph = build_graph(Config("", {"model_type": "llama", "num_hidden_layers": 1} | sizes))
    shards = [shard(prepare(graph, 100), rank, size) for rank in range(size)]
    assert [head for each in shards for head in each.all(Attend)[0].heads] == [*range(num_heads)]
    for each in shards:
        (attend,), (_, keys, _) = each.all(Attend), each.all(Linear)[0].matrix.parts
        rows = keys.kept[0] if size > 1 else range(keys.num_outputs)
        kv_heads = {row // attend.memory.head_size for row in rows}
        assert {head // group for head in attend.heads} == kv_heads != set()
    assert [i for each in shards for i in each.all(Linear)[2].matrix.columns] == [*range(9001)]
    assert [i for each in shards for i in each.head.matrix.columns] == [*range(50000)]


def test_the_ranks_hold_the_weights_and_the_cache_once(tiny_model):
    _, one = load(tiny_model("llama-blocks"), EngineOptions())
    _, two = load(tiny_model("llama-blocks"), EngineOptions(tp=2))
    # But for padding: to a panel in the vocabulary, and to an odd number of heads in a page.
    assert two.weight_bytes < 1.02 * one.weight_bytes
    assert two.page_bytes == one.page_bytes * 6 // 5


def test_more_ranks_than_heads_are_refused(tiny_model):
    with pytest.raises(OptionError, match=r"tp is 7, but .* at most 6 ranks"):
        LLM(tiny_model("llama"), tp=7)


def test_a_rank_that_cannot_load_says_why(tiny_model, monkeypatch):
    monkeypatch.setattr("lockstep.checkpoint.tensors.Tensors.digest", "another")
    with pytest.raises(ModelError, match=r"rank 1 failed: the files of .* have changed"):
        LLM(tiny_model("llama"), tp=2)
    assert not ranks()


def test_a_dead_rank_stops_the_engine_with_an_error(tiny_model):
    with LLM(tiny_model("llama"), tp=3) as llm:
        os.kill(ranks()[0].pid, signal.SIGKILL)
        with pytest.raises(GenerationError, match=r"rank \d was ended by signal 9"):
            llm.generate("x")
        with pytest.raises(LockstepError, match="the engine stopped"):
            llm.generate("x")
        eventually(lambda: not ranks())


def test_no_rank_outlives_a_killed_program(tiny_model):
    code = "import sys, lockstep; llm = lockstep.LLM(sys.argv[1], tp=2); print(flush=True); input()"
    command = [sys.executable, "-c", code, tiny_model("llama")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        program.stdout.readline()
        (rank,) = ranks()
        rank.suspend()  # so that it could not even notice
        program.kill()
    eventually(lambda: not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE)


def test_ranks_keep_to_their_numa_nodes(tiny_model, tmp_path, monkeypatch):
    allowed = os.sched_getaffinity(0)
    for node, cpus in enumerate([f"{min(allowed)}", "", f"{min(allowed) + 1}-4095,5000"]):
        (folder := tmp_path / f"sys/devices/system/node/node{node}").mkdir(parents=True)
        (folder / "cpulist").write_text(cpus + "\n")
    nodes = machine.numa_nodes(tmp_path)
    expected = {0: {min(allowed)}, 2: allowed - {min(allowed)}}
    assert nodes == {node: cpus for node, cpus in expected.items() if cpus}
    monkeypatch.setattr(machine, "numa_nodes", lambda: nodes)
    with LLM(tiny_model("llama"), tp=2) as llm:
        llm.generate("x", SamplingParams(max_tokens=1))
        assert os.sched_getaffinity(llm._versions.current.engine._thread.native_id) == nodes[0]
    assert os.sched_getaffinity(0) == allowed


def test_one_process_spreads_its_memory_over_the_numa_nodes(tiny_model, monkeypatch):
    seen = []
    monkeypatch.setattr("lockstep._native.interleave_memory", seen.append)
    for nodes in ({3: {0, 1}}, {0: {0}, 2: {1}}):
        monkeypatch.setattr(machine, "numa_nodes", nodes.copy)
        LLM(tiny_model("llama")).close()
    assert seen == [[], [0, 2]]
