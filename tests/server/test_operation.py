"""What holds on every dialect: access, limits, cancellation, isolation and metrics."""

import contextlib
import json
import logging
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from lockstep.server import run
from support import tiny
from support.bits import bits
from support.serving import PATIENCE, eventually, frames, serve

HELLO = [{"role": "user", "content": "Hi"}]
LONG = {"max_tokens": 600, "ignore_eos": True}
GENERATIONS = {
    "completions": ("POST", "/v1/completions", {"prompt": "a", **LONG}),
    "completions stream": ("POST", "/v1/completions", {"prompt": "a", "stream": True, **LONG}),
    "chat": ("POST", "/v1/chat/completions", {"messages": HELLO, "n": 2, **LONG}),
    "chat stream": ("POST", "/v1/chat/completions", {"messages": HELLO, "stream": True, **LONG}),
    "tgi": ("POST", "/generate", {"inputs": "a", "parameters": {}}),
    "tgi stream": ("POST", "/", {"inputs": "a", "parameters": {}, "stream": True}),
    "megatron": ("PUT", "/api", {"prompts": ["a"], "top_k": 1}),
    "beams": ("PUT", "/api", {"prompts": ["a"], "beam_width": 3, "stop_token": 404}),
}
EVERY_GENERATION = pytest.mark.parametrize("call", GENERATIONS.values(), ids=GENERATIONS)


def routes_of(server, **options):
    paths = server.get("/openapi.json", **options).json()["paths"]
    return [(method.upper(), path) for path, methods in paths.items() for method in methods]


@EVERY_GENERATION
def test_every_answer_has_an_id_a_seed_and_the_fingerprint(server, llm, call):
    one, other = (server.request(*call).headers for _ in range(2))
    assert one["x-request-id"] != other["x-request-id"]
    assert (one["x-lockstep-fingerprint"], int(one["x-lockstep-seed"]) >= 0) == (
        llm.fingerprint,
        True,
    )


def test_the_key_guards_everything_but_health(tiny_model):
    with serve(tiny_model("llama"), api_key="sesame") as server:
        right = {"headers": {"Authorization": "bearer sesame"}}
        others = [
            ("GET", path) for path in ("/docs", "/openapi.json", "/api-doc/openapi.json", "/x")
        ]
        for method, path in routes_of(server, **right) + others:
            is_health = method == "GET" and path in ("/", "/health", "/ping")
            for header in ("", "Bearer ", "Bearer sesam", "Bearer sesamé", "Basic sesame"):
                response = server.request(method, path, {}, headers={"Authorization": header})
                assert response.status_code == (200 if is_health else 401), path
            assert server.request(method, path, {}, **right).status_code != 401


def test_other_origins_get_nothing_unless_they_are_allowed(server, tiny_model):
    def preflight(to, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        response = to.request("OPTIONS", "/generate", headers=headers)
        return response.headers.get("access-control-allow-origin")

    page, body = "http://page.example", b'{"inputs": "a", "parameters": {"max_new_tokens": 1}}'
    assert preflight(server, page) is None
    form = {"Content-Type": "text/plain"}
    assert server.request("POST", "/", data=body, headers=form).status_code == 200
    for origin, status in [(page, 403), ("https://page.example", 415), (server.url, 415)]:
        response = server.request("POST", "/", data=body, headers=form | {"Origin": origin})
        assert response.status_code == status
    with serve(tiny_model("llama"), cors_allow_origin=[page + "/"], api_key="k") as allowing:
        assert (preflight(allowing, page), preflight(allowing, "http://x.example")) == (page, None)


@pytest.mark.parametrize("log_prompts", [False, True])
def test_prompts_are_logged_only_on_request(tiny_model, caplog, log_prompts):
    caplog.set_level(logging.DEBUG)
    with serve(tiny_model("llama"), log_prompts=log_prompts) as server:
        response = server.post("/v1/completions", prompt="a secret\nline")
        server.post("/v1/completions", prompt={"a secret": 1})
        server.put("/api", prompts=["hushed"], no_log=True)
        server.get("/forged%0Aline")
    assert ("secret" in caplog.text, "hushed" in caplog.text) == (log_prompts, False)
    assert "\nline" not in caplog.text
    assert f"{response.headers['x-request-id']} POST /v1/completions 200" in caplog.text


@pytest.fixture(scope="module")
def strict(tiny_model):
    limits = {"max_prompts": 3, "max_n": 2, "max_beam_width": 2, "max_stop_strings": 1}
    limits |= {
        "max_alternatives": 2,
        "max_input_tokens": 30,
        "max_json_depth": 9,
        "max_text_length": 60,
    }
    with serve(tiny_model("llama"), max_body_size=500, **limits) as opened:
        yield opened


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("route", "body_with", "limit", "cause"),
    [
        ("POST /v1/completions", lambda x: {"prompt": ["a"] * x}, 3, "--max-prompts"),
        ("POST /v1/completions", lambda x: {"prompt": ["a"] * x, "n": 2}, 1, "--max-prompts"),
        ("POST /v1/completions", lambda x: {"prompt": "a", "n": x}, 2, "--max-n"),
        ("POST /v1/completions", lambda x: {"prompt": "a", "stop": ["b"] * x}, 1, "--max-stop-"),
        ("POST /v1/completions", lambda x: {"prompt": "a", "logprobs": x}, 2, "--max-alternatives"),
        ("POST /v1/completions", lambda x: {"prompt": [5] * x}, 30, "--max-input-tokens"),
        ("POST /v1/completions", lambda x: {"prompt": "a", "x": nested(x)}, 8, "--max-json-depth"),
        ("POST /v1/completions", lambda x: {"prompt": "a", "x": "y" * x}, 476, "--max-body-size"),
        ("POST /v1/chat/completions", lambda x: {"messages": HELLO, "n": x}, 2, "--max-n"),
        ("POST /", lambda x: {"inputs": "a", "parameters": {"best_of": x, "top_k": 2}}, 2, "<= 2"),
        ("POST /", lambda x: {"inputs": "\0" * x}, 30, "less than 30"),
        ("PUT /api", lambda x: {"prompts": ["a"] * x}, 3, "prompts is 3"),
        ("PUT /api", lambda x: {"prompts": [[5] * x]}, 30, "--max-input-tokens"),
        ("PUT /api", lambda x: {"prompts": ["a"], "beam_width": x}, 2, "--max-beam-width"),
        ("PUT /tokenize", lambda x: {"prompts": ["a"], "x": "y" * x}, 473, "--max-tokenize-size"),
        ("PUT /tokenize", lambda x: {"prompts": ["a", "a" * x]}, 60, "--max-text-length"),
        ("POST /tokenize", lambda x: {"prompt": "a" * x}, 60, "--max-text-length"),
        ("POST /tokenize", lambda x: {"inputs": "a" * x}, 60, "--max-text-length"),
        ("POST /", lambda x: {"inputs": "a" * x, "parameters": {"truncate": 1}}, 60, "--max-text-"),
        (
            "POST /chat_tokenize",
            lambda x: {"messages": [{"role": "user", "content": "a" * x}]},
            19,
            "--max-text-",
        ),
    ],
)
def test_each_limit_is_exact_and_its_refusal_names_it(strict, route, body_with, limit, cause):
    assert strict.request(*route.split(), body_with(limit)).status_code == 200
    refusal = strict.request(*route.split(), body_with(limit + 1))
    assert (refusal.status_code in (400, 413, 422), cause in refusal.text) == (True, True)


def test_a_body_of_unknown_length_is_limited_too(strict):
    assert strict.request("POST", "/", data=iter([b" " * 400] * 50)).status_code == 413


def test_a_request_that_would_fill_the_memory_is_refused(server):
    body = {"prompt": ["a"] * 1000, "logprobs": 20, "max_tokens": 600}
    assert "more than 10000000 logprobs" in server.post("/v1/completions", **body).text
    assert "1000000 brackets" in server.post("/v1/completions", prompt="a", x=[[]] * 10**6).text
    assert "1000000 texts" in server.put("/tokenize", prompts=[""] * 10**6).text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "it is empty"),
        (b'{"a": ', "truncated"),
        (b"[]", "object"),
        (b'{"prompts": ["\xff"], "prompt": "\xff"}', "(?i)utf-8|list of strings"),
        (b'{"prompt": "\\ud83d"}', "not a JSON object"),
        (b'{"temperature": NaN}', "not a JSON object"),
        (b'{"a": ' + b"[" * 10**5, "--max-json-depth"),
    ],
    ids=range(7),
)
def test_bad_json_is_refused_on_every_route(server, data, cause):
    for method, path in routes_of(server):
        if method in ("POST", "PUT") and not path.endswith(("/metadata", "/cancel")):  # no body
            response = server.request(method, path, data=data)
            assert response.status_code == 400
            assert re.search(cause, json.dumps(response.json())), path


def test_a_bom_and_crlf_are_fine(server):
    data = b'\xef\xbb\xbf{\r\n"prompt": "a"\r\n}\r\n'
    assert server.request("POST", "/tokenize", data=data).json()["tokens"] == server.ids("a")


def test_unknown_routes_and_methods_get_their_dialects_error(server):
    assert server.get("/v1/x").json()["error"]["code"] == "not_found"
    response = server.get("/tokenize")
    assert (response.status_code, response.headers["allow"]) == (405, "PUT, POST")
    assert server.request("HEAD", "/health").status_code == 200


def test_a_full_queue_is_refused_until_there_is_room(tiny_model):
    with serve(tiny_model("llama"), max_queue=2) as server:
        server.puppet.allow(0)
        with server.open(*GENERATIONS["chat"]):
            eventually(lambda: server.service.num_queued == 2)
            for name, call in GENERATIONS.items():
                response = server.request(*call)
                assert response.status_code == (200 if name == "tgi stream" else 429)
                assert response.headers["retry-after"] == "1"
                assert "overloaded" in response.text or "--max-queue" in response.text
            assert server.get("/health").status_code == 200
        server.reset()
        assert server.request(*GENERATIONS["tgi"]).status_code == 200


def test_requests_that_are_tokenised_at_once_do_not_all_pass_the_queues_limit(
    tiny_model, monkeypatch
):
    with serve(tiny_model("llama"), max_queue=4) as server, ThreadPoolExecutor(4) as pool:
        barrier, choices = threading.Barrier(4), server.service.builder.choices

        def together(*arguments):
            barrier.wait(PATIENCE)
            return choices(*arguments)

        monkeypatch.setattr(server.service.builder, "choices", together)
        server.puppet.allow(0)
        calls = [pool.submit(server.post, "/v1/completions", prompt="a", n=9) for _ in range(4)]
        eventually(lambda: sum(call.done() for call in calls) == 3)
        server.puppet.allow(None)
        assert sorted(call.result().status_code for call in calls) == [200, 429, 429, 429]


@EVERY_GENERATION
def test_a_client_that_leaves_in_mid_answer_is_cancelled(server, call):
    server.puppet.allow(3)
    start = server.puppet.num_steps
    with server.open(*call):
        eventually(lambda: server.puppet.num_steps == start + 3)
        assert server.service.engine.load.num_pages_in_use > 0
    eventually(lambda: server.service.num_queued == 0)
    server.reset()
    assert server.puppet.num_steps <= start + 4


@EVERY_GENERATION
def test_a_client_that_leaves_the_queue_never_runs(server, call):
    server.puppet.allow(0)
    start = server.puppet.num_steps
    with server.open("POST", "/v1/completions", {"prompt": "b", "max_tokens": 1}) as first:
        eventually(lambda: server.service.engine.load.num_waiting == 1)
        with server.open(*call):
            eventually(lambda: server.service.num_queued > 1)
        eventually(lambda: server.service.num_queued == 1)
        server.puppet.allow(None)
        assert b"200 OK" in first.recv(100)
    server.reset()
    assert server.puppet.num_steps == start + 1


def test_a_reader_that_reads_nothing_holds_up_no_one_and_loses_nothing(server):
    body = {
        "messages": HELLO,
        "n": 24,
        "logprobs": True,
        "top_logprobs": 20,
        "stream": True,
        **LONG,
    }
    with server.open("POST", "/v1/chat/completions", body, receive_buffer=4096) as sock:
        assert b"200 OK" in sock.recv(100)
        assert server.request(*GENERATIONS["tgi"]).status_code == 200
        # Its answers end, and free their pages.
        eventually(lambda: (server.service.num_queued, *server.service.engine.load[:3]) == (0,) * 4)
        with sock.makefile("rb") as file:
            data = file.read()
    assert len(data) > 20e6  # more than the system's buffers hold
    assert (data.count(b"data: {"), data.count(b"data: [DONE]")) == (24 * 600, 1)


def test_huge_prompts_being_tokenised_hold_up_no_one(server, monkeypatch):
    encode, entered, release = server.model.tokenizer.encode, threading.Event(), threading.Event()

    def slow_encode(text, **options):
        if len(text) > 1000:
            entered.set()
            assert release.wait(PATIENCE)
        return encode(text[:10], **options)

    monkeypatch.setattr(server.model.tokenizer, "encode", slow_encode)
    body = {"inputs": "a " * 10**5, "parameters": {"truncate": 1, "max_new_tokens": 1}}
    with ThreadPoolExecutor(12) as pool:
        huge = [pool.submit(server.request, "POST", "/generate", body) for _ in range(12)]
        try:
            assert entered.wait(PATIENCE)
            assert {server.request(*call).status_code for call in GENERATIONS.values()} == {200}
        finally:
            release.set()
    assert {future.result().status_code for future in huge} == {200}


def test_a_failing_request_fails_alone_in_its_dialects_shape(server):
    server.puppet.failing_prompt = server.ids("a")
    with ThreadPoolExecutor() as pool:
        calls = {name: pool.submit(server.request, *call) for name, call in GENERATIONS.items()}
    responses = {name: call.result() for name, call in calls.items()}
    statuses = {
        name: responses[name].status_code for name in ("completions", "tgi", "megatron", "chat")
    }
    assert statuses == {"completions": 500, "tgi": 424, "megatron": 500, "chat": 200}
    assert "not a distribution" in responses["completions"].json()["error"]["message"]
    *pieces, error, done = frames(responses["completions stream"])
    assert (len(pieces), error["error"]["type"], done) == (2, "server_error", "[DONE]")
    assert frames(responses["tgi stream"])[2]["error_type"] == "generation"


def test_a_stopped_engine_is_unhealthy(tiny_model):
    with serve(tiny_model("llama")) as server:
        server.service.engine.close()
        response = server.get("/health")
        assert response.status_code == server.request(*GENERATIONS["chat"]).status_code == 503
        assert response.json() == {"error": "unhealthy", "error_type": "healthcheck"}


@pytest.mark.parametrize("name", ["chat stream", "tgi stream"])
def test_a_waiting_stream_is_kept_alive(server, monkeypatch, name):
    monkeypatch.setattr(run, "KEEP_ALIVE_SECONDS", 0.01)
    server.puppet.allow(0)
    with server.request(*GENERATIONS[name], stream=True) as response:
        assert next(response.iter_content(None)).startswith(b":\n\n")


def test_no_token_of_many_streams_waits_for_a_next_step(tiny_model):
    with serve(tiny_model("llama")) as server, contextlib.ExitStack() as stack:
        puppet = server.puppet
        puppet.allow(0)
        for _ in range(12):
            stack.enter_context(server.request(*GENERATIONS["completions stream"], stream=True))
        puppet.allow(9)
        eventually(lambda: puppet.num_steps == 9)
        eventually(
            lambda: server.metrics()["lockstep_generated_tokens_total"] == puppet.num_results
        )
        assert puppet.num_results > 50


def test_draining_finishes_what_was_accepted_and_then_ends_stragglers_with_an_error(tiny_model):
    for timeout, status in [(PATIENCE, b"200"), (0, b"503")]:
        with serve(tiny_model("llama"), drain_timeout=timeout) as server:
            server.puppet.allow(0)
            with server.open(*GENERATIONS["completions"]) as sock:
                eventually(lambda: server.service.engine.load.num_waiting == 1)
                server.listener.should_exit = True
                eventually(lambda: not server.listener.servers[0].is_serving())
                with pytest.raises(ConnectionError):
                    server.open(*GENERATIONS["completions"])
                while timeout == 0 and server.service.engine.why_stopped is None:
                    server.puppet.allow(1)
                    time.sleep(0.05)
                server.puppet.allow(None)
                assert sock.recv(12).endswith(status)


def test_a_salt_keeps_prefixes_apart_and_changes_no_bit(server):
    prompt, seen = tiny.token_ids(72, 40), []

    def num_cached(header=None, **body):
        body |= {"prompt": prompt, "seed": 1, "echo": True, "logprobs": 1}
        headers = {"X-Cache-Salt": header} if header else {}
        answer = server.request("POST", "/v1/completions", body, headers=headers).json()
        seen.append(answer["choices"])
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    salts = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"header": "a"}]
    salts.append({"header": "a", "cache_salt": "a"})
    assert [num_cached(**salt) for salt in salts * 2] == [0] * 5 + [31] * 5
    assert seen == [seen[0]] * 10


@pytest.mark.parametrize("name", ["chat", "tgi", "megatron", "beams"])
def test_every_dialect_takes_a_salt(server, name):
    method, path, body = GENERATIONS[name]
    text = f"{name} {tiny.PROSE[:200]}"
    messages = [{"role": "user", "content": text}]
    prompts = {"inputs": text, "prompts": [text], "messages": messages, "max_tokens": 1, "n": 1}
    body = {key: prompts.get(key, value) for key, value in body.items()}

    def next_hit(salt):
        before = server.metrics()["lockstep_cached_prompt_tokens_total"]
        server.request(method, path, body | {"cache_salt": salt})
        return server.metrics()["lockstep_cached_prompt_tokens_total"] > before

    assert [next_hit(salt) for salt in "aba"] == [False, False, True]


def test_a_crowd_of_all_dialects_in_a_small_cache_gets_the_bits_of_each_alone(server, tiny_model):
    def call(seed):
        rng = random.Random(seed)
        text = tiny.PROSE[: rng.randrange(1, 300)]
        sampling = rng.choice([{"top_k": 9}, {"top_p": 0.7}, {"temperature": 1.3}])
        penalty = rng.choice([{}, {"repetition_penalty": 1.4}, {"frequency_penalty": 1.0}])
        common, count = {**sampling, **penalty, "seed": seed}, rng.randrange(6)
        tgi = {**common, "top_n_tokens": count, "decoder_input_details": True, "max_new_tokens": 60}
        return [
            (
                "POST",
                "/v1/completions",
                {"prompt": text, "n": 3, "logprobs": count, "max_tokens": 90, **common},
            ),
            ("POST", "/generate", {"inputs": text, "parameters": tgi}),
            ("PUT", "/api", {"prompts": [text], "logprobs": True, "random_seed": seed, **sampling}),
            ("PUT", "/api", {"prompts": [text], "beam_width": 2, "tokens_to_generate": 20}),
        ][seed % 4]

    def outcome(of, seed):
        response = of.request(*call(seed))
        assert response.status_code == 200
        return bits(response.json().get("choices") or response.json())

    with (
        serve(tiny_model("llama"), kv_cache_size="300KiB") as crowded,
        ThreadPoolExecutor(32) as pool,
    ):
        crowded.puppet.allow(0)
        together = [pool.submit(outcome, crowded, seed) for seed in range(32)]
        eventually(lambda: crowded.service.num_queued == 8 * 3 + 24)
        crowded.puppet.allow(None)
        assert [future.result() for future in together] == [outcome(server, s) for s in range(32)]
        assert crowded.metrics()["lockstep_preemptions_total"] > 0


@pytest.mark.parametrize("place", range(10, 15))
def test_drafts_past_a_stop_string_reach_no_text_id_logprob_or_count(server, tiny_model, place):
    text = "".join(map(chr, range(1, 25)))  # one token each

    def answers(of):
        of.says(text)
        stop, prompt = [text[place]], text * 2
        body = {"prompt": prompt, "stop": stop, "logprobs": 1, "return_token_ids": True, "seed": 1}
        completion = of.post("/v1/completions", **body).json()
        parameters = {"stop": stop, "details": True}
        streamed = frames(of.post("/generate_stream", inputs=prompt, parameters=parameters))
        return bits([completion["choices"], completion["usage"]["total_tokens"], streamed])

    with serve(tiny_model("llama"), speculate="ngram") as drafting:
        assert answers(drafting) == answers(server)
        assert drafting.metrics()["lockstep_accepted_tokens_total"] > place
        assert drafting.metrics()["lockstep_generated_tokens_total"] == 2 * (place + 1)


def test_metrics(tiny_model):
    with serve(tiny_model("llama")) as server:
        for _ in range(2):
            server.post("/v1/completions", prompt=[5] * 40, max_tokens=6, ignore_eos=True)
        server.post("/generate", inputs="")
        server.get("/nowhere")
        server.puppet.allow(1)
        with server.open("POST", "/v1/completions", {"prompt": [6] * 20}):
            eventually(lambda: server.metrics()["lockstep_prompt_tokens_total"] == 100)
            values = server.metrics()
    expected = {
        "lockstep_time_to_first_token_seconds_count": 3,
        "lockstep_time_between_tokens_seconds_count": 10,
        "lockstep_answers_running": 1,
        "lockstep_answers_waiting": 0,
        "lockstep_kv_cache_usage_ratio": 2 / server.model.cache.num_pages,
        "lockstep_prefix_cache_hit_ratio": 0.32,
        "lockstep_generated_tokens_total": 13,
        ("lockstep_http_responses_total", "POST", "/generate", "422"): 1,
        ("lockstep_http_responses_total", "other", "other", "404"): 1,
        "tgi_request_count": 3,
        "tgi_request_success": 2,
        ("tgi_request_failure", "validation"): 1,
        "tgi_batch_current_size": 1,
        "tgi_queue_size": 0,
        "tgi_request_duration_count": 2,
        "tgi_request_input_length_sum": 80,
        "tgi_request_generated_tokens_sum": 12,
    }
    assert {name: values[name] for name in expected} == expected
