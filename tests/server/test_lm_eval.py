"""lm-eval through the server and in process, against its own `hf` back end."""

import json
import math
import subprocess
import sys

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

from lockstep import OptionError, RequestError
from lockstep.integrations.lm_eval import LockstepLM
from support import effort, eval_tasks, oracle, tiny
from support.bits import bits
from support.serving import serve

# The engine's tolerance for one token, as in test_real_models.py. A word has at least one.
TOLERANCE = 0.003
WINDOW = 126  # each back end takes a different number of tokens off its limit
# The command, but the harness does not first read the thousands of tasks that it comes with.
LOCKSTEP = """
import functools, runpy
from lm_eval.tasks import TaskManager
TaskManager.__init__ = functools.partialmethod(TaskManager.__init__, include_defaults=False)
runpy.run_module("lockstep", run_name="__main__")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return eval_tasks.write_all(tmp_path_factory.mktemp("tasks"))


@pytest.fixture(scope="module")
def evaluate(folder):
    def answers(model, model_args=None, tasks=eval_tasks.NAMES, **options):
        """For each task, (the request's last text, its answer) for every request."""
        manager = TaskManager(include_path=str(folder), include_defaults=False)
        results = lm_eval.simple_evaluate(
            model, model_args, list(tasks), task_manager=manager, bootstrap_iters=0, **options
        )
        return {
            task: [
                (arguments[-1], *repeats)
                for sample in samples
                for arguments, repeats in zip(sample["arguments"], sample["resps"], strict=True)
            ]
            for task, samples in results["samples"].items()
        }

    return answers


@pytest.fixture(scope="module")
def through_server(evaluate):
    def answers(server, batch_size, concurrency=1, **more):
        arguments = {"base_url": server.url + "/v1/completions", "max_length": WINDOW + 2}
        arguments |= {"num_concurrent": concurrency, "max_retries": 1, **more}
        return evaluate("local-completions", arguments, batch_size=batch_size)

    return answers


@pytest.fixture(scope="module")
def one_by_one(through_server):
    with serve(oracle.SMOLLM, prefix_cache=False) as server:
        return through_server(server, batch_size=1)


def test_scores_match_the_hf_back_end(evaluate, through_server):
    with serve(oracle.SMOLLM, activations="f32") as server:
        served = through_server(server, batch_size=16)
    arguments = {"pretrained": oracle.SMOLLM, "dtype": "float32", "max_length": WINDOW}
    theirs = evaluate("hf", arguments, device="cpu")
    assert served["generation"] == theirs["generation"]
    assert len({text for _, text in theirs["generation"]}) > 3
    for (text, ours), (_, expected) in zip(served["rolling"], theirs["rolling"], strict=True):
        assert ours == pytest.approx(expected, abs=TOLERANCE * len(text.split()))
    for task in ("choice", "likelihood"):
        for (text, ours), (_, expected) in zip(served[task], theirs[task], strict=True):
            assert ours[0] == pytest.approx(expected[0], abs=TOLERANCE * len(text.split()))
            assert ours[1] == expected[1]
    assert {is_greedy for _, (_, is_greedy) in served["likelihood"]} == {False, True}


@pytest.mark.parametrize(
    ("batch_size", "concurrency"), [(16, 3), *effort.count([], [(16, 1), (1, 12)])]
)
def test_scores_are_bit_equal_at_any_batch_size_and_concurrency(
    through_server, one_by_one, batch_size, concurrency
):
    # A fresh one, or all would come from the cache.
    with serve(oracle.SMOLLM, speculate="auto") as server:
        assert bits(through_server(server, batch_size, concurrency)) == bits(one_by_one)


def test_the_harness_own_tokenizer_gives_the_same_bits(through_server, one_by_one, smollm_server):
    local = {"tokenizer_backend": "huggingface", "tokenizer": oracle.SMOLLM}
    assert bits(through_server(smollm_server, 16, **local)) == bits(one_by_one)


def test_the_engine_in_process_gives_the_same_bits(evaluate, one_by_one):
    model = LockstepLM(oracle.SMOLLM, max_length=WINDOW)
    assert bits(evaluate(model)) == bits(one_by_one)


def test_the_two_ways_agree_on_a_model_with_bos_once_neither_adds_it(
    evaluate, through_server, sentencepiece_folder
):
    with serve(sentencepiece_folder) as server:
        served = bits(through_server(server, 16))
    for adds_bos in (False, True):
        model = LockstepLM(sentencepiece_folder, max_length=WINDOW, add_bos_token=adds_bos)
        own = bits(evaluate(model, tasks=["choice", "likelihood", "rolling"]))
        assert all(item in served for item in own) != adds_bos


def test_a_template_that_refuses_system_messages_goes_without(model_copy):
    refusing = (
        "{{ raise_exception('no') if messages[0].role == 'system' else messages[0].content }}"
    )
    (model_copy / "chat_template.jinja").write_text(refusing)
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
    assert LockstepLM(model_copy).apply_chat_template(messages) == "b"


def test_chat_completions_agree_with_the_engine_in_process(evaluate, smollm_server):
    options = {"tasks": ["generation"], "apply_chat_template": True, "limit": 3}
    options["gen_kwargs"] = {"until": ["."]}
    arguments = {"base_url": smollm_server.url + "/v1/chat/completions", "num_concurrent": 3}
    served = evaluate("local-chat-completions", arguments, **options)
    assert served == evaluate(LockstepLM(oracle.SMOLLM), **options)
    assert all(text for _, text in served["generation"])


def test_repeats_are_other_samples_and_themselves_repeat(evaluate, folder, tiny_model):
    options = {"generation_kwargs": {"do_sample": True, "temperature": 1, "max_gen_toks": 9}}
    documents = [{"text": "a", "target": "b"}]
    eval_tasks.write_task(folder, "repeats", documents, "exact_match", repeats=3, **options)
    first, second = (evaluate(LockstepLM(tiny_model("llama")), tasks=["repeats"]) for _ in range(2))
    assert (first == second, len(set(first["repeats"][0][1:]))) == (True, 3)


def test_the_harness_seed_is_the_one_that_samples(evaluate, folder, tiny_model):
    options = {"generation_kwargs": {"do_sample": True, "temperature": 1, "max_gen_toks": 9}}
    eval_tasks.write_task(
        folder, "sampled", [{"text": "a", "target": "b"}], "exact_match", **options
    )
    model = {"pretrained": str(tiny_model("llama"))}
    samples = [evaluate("lockstep", model, ["sampled"], numpy_random_seed=x) for x in (1, 2)]
    assert samples[0] != samples[1] == evaluate("lockstep", model | {"seed": 2}, ["sampled"])


def test_a_small_kv_cache_gives_the_same_score_or_a_refusal(evaluate, tiny_model):
    small = {"kv_cache_size": "40KiB"}
    with pytest.raises(RequestError, match="--max-context 64"):
        evaluate(LockstepLM(tiny_model("llama"), **small), tasks=["rolling"])
    one, other = (LockstepLM(tiny_model("llama"), max_length=60, **x) for x in (small, {}))
    assert evaluate(one, tasks=["rolling"]) == evaluate(other, tasks=["rolling"])


def test_a_generation_option_that_would_be_ignored_is_refused(evaluate, tiny_model):
    with pytest.raises(RequestError, match="no_repeat_ngram_size in a task's"):
        evaluate(
            LockstepLM(tiny_model("llama")),
            tasks=["generation"],
            gen_kwargs={"no_repeat_ngram_size": 2},
        )


def test_the_device_is_the_engines_option_and_not_the_harness_own(tiny_model):
    model, added = str(tiny_model("llama")), {"device": "cuda:0", "batch_size": 4}
    assert LockstepLM.create_from_arg_string(f"pretrained={model},device=cpu", added).max_length
    with pytest.raises(OptionError, match="device must be one of auto, cpu, cuda, not 'tpu'"):
        LockstepLM.create_from_arg_obj({"pretrained": model, "device": "tpu"}, added)


@pytest.mark.parametrize("name", ["seed", "add_bos_token"])
def test_a_bad_model_argument_is_refused_before_the_model_is_read(name):
    with pytest.raises(RequestError, match=f"{name} must be"):
        LockstepLM.create_from_arg_string(f"pretrained=/nowhere,{name}=no")


def test_the_eval_command(evaluate, folder, tiny_model, tmp_path):
    model = tiny.copy(tiny_model("llama"), tmp_path / "a=b, c")
    own = LockstepLM(model, quantize="q8")
    fingerprint = own.get_model_info()["system_fingerprint"]
    command = [sys.executable, "-c", LOCKSTEP, "eval", model, "--expect-fingerprint", fingerprint]
    command += ["--seed", "7"]
    command += ["--include_path", folder, "--output_path", tmp_path / "out", "--tasks"]
    done = subprocess.run([*command, "rolling"], capture_output=True, text=True, check=False)
    assert (done.returncode, "word_perplexity" in done.stdout) == (0, True), done.stderr
    (path,) = tmp_path.glob("out/*/results*.json")
    results = json.loads(path.read_text())
    config = results["config"]
    assert (config["system_fingerprint"], config["device"]) == (fingerprint, "cpu")
    assert (config["lockstep"]["seed"], config["lockstep"]["max_length"]) == (7, tiny.CONTEXT - 1)
    pairs = evaluate(own, tasks=["rolling"])["rolling"]
    mean = sum(score for _, score in pairs) / sum(len(text.split()) for text, _ in pairs)
    assert results["results"]["rolling"]["word_perplexity,none"] == pytest.approx(math.exp(-mean))
