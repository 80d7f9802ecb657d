"""`load_weights`: the bits of a fresh start, whatever is under way and whatever the folder has."""

import asyncio
import gc
import json
import os
import shutil
import weakref
from pathlib import Path

import pytest

from lockstep import LLM, AsyncLLM, LockstepError, ModelError, SamplingParams
from lockstep.backends.cpu.weights import PackedWeights
from support import tiny
from support.bits import bits
from support.serving import PATIENCE
from support.training import train

PROMPT = tiny.token_ids(3, 40)  # it fills pages, which the prefix cache keeps
PARAMS = SamplingParams(max_tokens=12, seed=1, ignore_eos=True, logprobs=2, prompt_logprobs=1)


def answer(llm):
    return bits(llm.generate(PROMPT, PARAMS))


def fresh(folder, **options):
    with LLM(folder, **options) as llm:
        return answer(llm)


@pytest.mark.parametrize("options", [{}, {"quantize": "q4", "speculate": "ngram"}], ids=str)
def test_each_step_in_one_folder_is_a_fresh_start(model_copy, options):
    with LLM(model_copy, **options) as llm:
        seen = [answer(llm)]
        for _ in range(2):
            fingerprint = llm.load_weights(train(model_copy))
            (new,) = llm.generate(PROMPT, PARAMS)
            assert (new.fingerprint, new.num_cached_tokens) == (fingerprint, 0)
            assert bits([new]) == fresh(model_copy, **options)
            assert bits(new.logprobs) not in [old["logprobs"] for (old,) in seen]
            seen.append(bits([new]))


def test_a_trainers_floats_follow_bf16_weights(model_copy):
    with LLM(model_copy) as llm:
        tiny.edit_weights(model_copy, lambda x: x.update({k: v.float() for k, v in x.items()}))
        llm.load_weights(model_copy)
        assert answer(llm) == fresh(model_copy)


def test_settings_that_a_fingerprint_selected_stay(model_copy):
    (first,) = fresh(model_copy, quantize="q8")
    with LLM(model_copy, expect_fingerprint=first["fingerprint"]) as llm:
        llm.load_weights(train(model_copy))
        assert answer(llm) == fresh(model_copy, quantize="q8")


def test_calls_that_came_first_end_on_the_old_weights(model_copy, llm):
    (expected,) = llm.generate(PROMPT, PARAMS)
    with LLM(model_copy) as own:
        begun, waiting = own.stream(PROMPT, PARAMS), own.stream(PROMPT, PARAMS)
        first = next(begun)
        assert own.load_weights(train(model_copy)) != expected.fingerprint
        for pieces in ([first, *begun], [*waiting]):
            assert {piece.fingerprint for piece in pieces} == {expected.fingerprint}
            assert bits([x for piece in pieces for x in piece.logprobs]) == bits(expected.logprobs)


def test_an_update_while_a_call_is_checked_gives_it_one_version(model_copy, monkeypatch):
    with LLM(model_copy) as llm:
        old = llm._builder

        def update_first(prompt):
            llm.load_weights(train(model_copy))
            return prompt

        monkeypatch.setattr(old, "prompt_ids", update_first)
        answers = llm.generate(PROMPT, PARAMS)
        assert bits(answers) == fresh(model_copy)


def cut_short(folder):
    os.truncate(folder / "model.safetensors", 100_000)


def poison(folder):
    tiny.edit_weights(folder, lambda x: x["model.norm.weight"].fill_(float("nan")))


def respell(folder):
    path = folder / "tokenizer.json"
    path.write_text(path.read_text().replace("<|start|>", "<|begin|>"))


def pool(folder):
    modules = [{"type": "Transformer", "path": ""}, {"type": "Pooling", "path": "1_Pooling"}]
    (folder / "modules.json").write_text(json.dumps(modules))


def configured(**changes):
    return lambda folder: tiny.edit_json(folder / "config.json", **changes)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (shutil.rmtree, "there is no folder"),
        (cut_short, "truncated"),
        (poison, "holds NaN"),
        (respell, "another token for id 1"),
        (pool, "a model that generates"),
        (configured(vocab_size=410), "410 ids"),
        (configured(num_hidden_layers=1), "number or shape"),
        (configured(max_position_embeddings=99), "context is 99"),
    ],
)
def test_a_bad_folder_changes_nothing(model_copy, llm, spoil, cause):
    with LLM(model_copy) as own:
        spoil(model_copy)
        with pytest.raises(ModelError, match=cause):
            own.load_weights(model_copy)
        assert answer(own) == answer(llm)


def test_old_weights_are_kept_neither_in_memory_nor_on_disk(model_copy, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_CACHE_DIR", str(tmp_path / "cache"))
    alive, pack = weakref.WeakSet(), PackedWeights.pack
    monkeypatch.setattr(PackedWeights, "pack", lambda x, *rest: (alive.add(x), pack(x, *rest)))

    def large_files():
        return {path for path in (tmp_path / "cache").iterdir() if path.stat().st_size > 4096}

    def count_open_files():
        return sum(model_copy in link.resolve().parents for link in Path("/proc/self/fd").iterdir())

    gc.disable()  # a trainer may go many steps without a full collection
    try:
        with LLM(model_copy, quantize="q8") as llm:
            cached, num_open = large_files(), []
            for _ in range(3):
                old, unread = llm._versions.current.engine, llm.stream(PROMPT)
                llm.load_weights(train(model_copy))
                assert len(alive) == 2
                del unread
                old._thread.join(PATIENCE)
                assert len(alive) == 1
                num_open.append(count_open_files())
            assert num_open[-1] <= num_open[0]
            assert large_files() == cached != set()
    finally:
        gc.enable()


def test_closing_ends_every_version(model_copy):
    with LLM(model_copy) as llm:
        old = llm.stream(PROMPT)
        llm.load_weights(train(model_copy))
    for call in (lambda: next(old), lambda: answer(llm), lambda: llm.load_weights(model_copy)):
        with pytest.raises(LockstepError, match="closed"):
            call()


def test_async(model_copy):
    async def run():
        async with AsyncLLM(model_copy) as llm:
            await llm.load_weights(train(model_copy))
            return await llm.generate(PROMPT, PARAMS)

    assert bits(asyncio.run(run())) == fresh(model_copy)
