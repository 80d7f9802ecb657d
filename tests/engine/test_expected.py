"""Expected tokens change how many steps an answer takes, and nothing else."""

import random
from dataclasses import replace

import pytest

from lockstep import SamplingParams
from lockstep.api.requests import RequestBuilder
from lockstep.base.options import EngineOptions
from lockstep.engine.engine import Engine
from lockstep.engine.speculation.lookup import PromptLookup
from lockstep.loading.model import load
from support.bits import bits
from support.drive import drive, outcome

LONG = {"max_tokens": 150, "seed": 1, "logprobs": 2}
PARAMS = {
    "greedy": SamplingParams(**LONG, ignore_eos=True, temperature=0, frequency_penalty=2),
    "sampled": SamplingParams(**LONG, ignore_eos=True, top_p=0.9, repetition_penalty=1.3),
    "scored": SamplingParams(**LONG, ignore_eos=True, prompt_logprobs=1),
    "grammar": SamplingParams(**LONG, regex="[a-z ]{900}"),
}


@pytest.fixture(scope="module")
def loaded(tiny_model):
    return load(tiny_model("llama"), EngineOptions(threads=1))


def answer(loaded, params, expected=(), max_batch_tokens=512, drafter=None):
    """Its ids, all its bits, and the number of steps that gave tokens."""
    model, backend = loaded
    (request,) = RequestBuilder(model).choices(list(range(10, 30)), params)
    engine = Engine(backend, max_batch_tokens, True, drafter)
    updates = drive(engine, [(0, replace(request, expected=expected))])[request.id]
    whole = outcome(request, updates)
    return [token.token_id for token in whole["tokens"]], bits(whole), len(updates)


@pytest.mark.parametrize("name", PARAMS)
def test_a_known_answer_takes_the_steps_of_a_prompt(loaded, name):
    ids, plain, num_steps = answer(loaded, PARAMS[name])
    assert num_steps == 150
    assert answer(loaded, PARAMS[name], ids)[1:] == (plain, 2)
    assert answer(loaded, PARAMS[name], ids, max_batch_tokens=50)[1:] == (plain, 4)


def test_an_answer_finds_its_place_again_after_a_wrong_guess(loaded):
    ids, plain, _ = answer(loaded, PARAMS["sampled"])
    for guess in (ids[3:], [*ids[:40], 7, *ids[42:]], [*ids[:40], 7, 8, 9, *ids[41:]]):
        _, same, num_steps = answer(loaded, PARAMS["sampled"], guess)
        assert same == plain
        assert num_steps < 12


@pytest.mark.parametrize("name", ["sampled", "grammar"])
def test_no_guess_changes_an_answer(loaded, name):
    ids, plain, _ = answer(loaded, PARAMS[name])
    chance = random.Random(0)
    for share in (0.02, 0.2, 1):
        guess = [chance.randrange(400) if chance.random() < share else id for id in ids * 2]
        assert answer(loaded, PARAMS[name], guess, 40, PromptLookup())[1] == plain
