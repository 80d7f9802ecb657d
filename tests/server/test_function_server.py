"""A Python function in place of a model."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests

from lockstep import FunctionServer, OptionError, SamplingParams
from lockstep.base.options import EngineOptions
from lockstep.engine.engine import Engine
from lockstep.engine.request import Request, Sampling
from lockstep.integrations.gpt_oss import setup_model
from lockstep.loading.scripted import load_function
from support import tiny
from support.drive import drive
from support.serving import PATIENCE


def complete(server, prompt, **more):
    body = {"prompt": prompt, "max_tokens": 4, "return_token_ids": True} | more
    return requests.post(server.url + "/v1/completions", json=body, timeout=PATIENCE)


def ids_of(response):
    return [choice["token_ids"] for choice in response.json()["choices"]]


def run(function, folder, prompts, max_tokens):
    """Without HTTP. The requests arrive a step apart."""
    loaded = load_function(function, folder, EngineOptions())
    arrivals = [
        (id, Request(id, x, max_tokens, Sampling(temperature=0.5, num_prompt_tokens=len(x))))
        for id, x in enumerate(prompts)
    ]
    updates = drive(Engine(loaded.backend, 512, prefix_cache=True), arrivals)
    return [[t.token_id for u in updates[id] for t in u.tokens] for id in range(len(prompts))]


def test_a_fault_of_the_function_fails_its_request_alone(tiny_model):
    faults = {
        10: (lambda: 1 / 0, "infer_next_token raised ZeroDivisionError: division by zero"),
        20: (sys.exit, "infer_next_token raised SystemExit"),
        30: (lambda: tiny.VOCAB_SIZE, "returns must be an integer from 0 to 404, not 405"),
        40: (lambda: -1, "not -1"),
        50: (lambda: None, "not None"),
        60: (lambda: 5.0, "not 5.0"),
    }

    def infer_next_token(tokens, temperature):
        last = tokens.pop()  # the list is the function's own
        return faults[last][0]() if last in faults else np.int64(last + 1)

    with FunctionServer(infer_next_token, tiny_model("llama"), port=0) as server:
        with ThreadPoolExecutor(8) as pool:
            firsts = [100, *(id - 2 for id in faults), 200]
            good, *bad, other = pool.map(lambda id: complete(server, [id]), firsts)
        assert ids_of(good) + ids_of(other) == [[101, 102, 103, 104], [201, 202, 203, 204]]
        for response, (_, cause) in zip(bad, faults.values(), strict=True):
            assert response.status_code == 500
            assert cause in response.json()["error"]["message"]
        waiter = threading.Thread(target=server.wait)
        waiter.start()
        assert waiter.is_alive()
    waiter.join(PATIENCE)
    assert not waiter.is_alive()
    server.close()  # again
    with pytest.raises(requests.ConnectionError):
        complete(server, [100])


def test_a_function_that_keeps_one_answer_ready_serves_many(tiny_model):
    ready = []

    def infer_next_token(tokens, temperature=0.0, new_request=False):
        if new_request:
            ready[:] = range(tokens[0] + 1, tokens[0] + 99)
        return ready.pop(0)

    answers = run(infer_next_token, tiny_model("llama"), [[10], [20] * 600, [30], [10]], 5)
    assert answers == [list(range(first + 1, first + 6)) for first in (10, 20, 30, 10)]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda ids, t: int(t * 100), [50, 50]),
        (lambda ids, temperature, /: int(temperature * 100), [50, 50]),
        (lambda ids, *, temperature: int(temperature * 100), [50, 50]),
        (lambda ids, t, new_request: int(t * 100) + new_request, [51, 50]),
        (lambda ids, **more: int(more["temperature"] * 100) + more["new_request"], [51, 50]),
    ],
)
def test_it_is_called_as_its_signature_asks(tiny_model, function, expected):
    assert run(function, tiny_model("llama"), [[7, 8]], 2) == [expected]


async def _asynchronous(tokens, temperature):
    return 5


@pytest.mark.parametrize(
    ("function", "options", "cause"),
    [
        ("a/model", {}, "must be a function of"),
        (_asynchronous, {}, "not async"),
        (lambda tokens: 5, {}, r"not of \(tokens\)"),
        (max, {"speculate": "ngram"}, "leave out speculate"),
        (max, {"prot": 0}, "not 'prot'"),
    ],
)
def test_a_bad_start_is_refused(tiny_model, function, options, cause):
    with pytest.raises(OptionError, match=cause):
        FunctionServer(function, tiny_model("llama"), port=0, **options)


def test_a_back_end_for_gpt_oss_fits(tiny_model, llm):
    folder, prompts = tiny_model("llama"), [tiny.token_ids(seed, 20) for seed in range(2)]
    expected = llm.generate(prompts, SamplingParams(max_tokens=12, temperature=0))
    with FunctionServer(setup_model(folder), folder, port=0) as server:
        response = complete(server, prompts, max_tokens=12, temperature=0)
    assert ids_of(response) == [result.token_ids for result in expected]
