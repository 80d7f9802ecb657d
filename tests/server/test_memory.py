"""The memory that one request takes, and the budget that all of them share."""

import contextlib
import gc
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests
import zmq

from lockstep import SamplingParams
from lockstep.base import machine
from lockstep.server.errors import ApiError
from lockstep.server.memory import Budget, Share
from lockstep.server.run import Run
from lockstep.server.ticket import Ticket
from support import tiny
from support.auditing import audit, batch, verdicts
from support.batches import CHAT, COMPLETIONS, RESPONSES, line, read, write
from support.command import started
from support.serving import PATIENCE, eventually, frames, serve
from support.streams import ANY_PORT, ask, bare, connect, read_all

MIB = 1 << 20
HELLO = [{"role": "user", "content": "Hi"}]
SMALL = {"prompt": "a", "max_tokens": 2}
LONG = {"max_tokens": 600, "ignore_eos": True}
# It writes 7 MB, which is more than the system's buffers hold.
WORDY = {"messages": HELLO, "n": 8, "logprobs": True, "top_logprobs": 20, "stream": True, **LONG}


class Process:
    """The real command, with the default budget."""

    def __init__(self, pid, url, banner):
        self.url, self.endpoint = url, banner.partition("\nstream ")[2].split()[0]
        self._folder = Path(f"/proc/{pid}")

    def growth_during(self, work):
        """Of its peak memory, and then the work's result."""
        (self._folder / "clear_refs").write_text("5")
        before, result = self._size("VmRSS"), work()
        return self._size("VmHWM") - before, result

    def _size(self, name):
        return int(re.search(rf"{name}:\s*(\d+)", (self._folder / "status").read_text())[1]) << 10


@pytest.fixture(scope="module")
def process(tiny_model):
    arguments = [tiny_model("llama"), "--port", 0, "--stream-bind", ANY_PORT, "--threads", 1]
    with started(*arguments, drains_log=True) as (child, url, banner):
        yield Process(child.pid, url, banner)


def scored(num_prompts, **fields):
    prompts = [tiny.token_ids(seed, 690) for seed in range(num_prompts)]
    return {"prompt": prompts, "echo": True, "logprobs": 0, "max_tokens": 0} | fields


@pytest.mark.parametrize(
    ("route", "make_body"),
    [
        ("POST " + COMPLETIONS, lambda: scored(3, n=128)),
        ("POST " + COMPLETIONS, lambda: scored(1, n=32, logprobs=20, stream=True)),
        ("POST /detokenize", lambda: {"tokens": [tiny.START] * 10**6}),
        ("PUT /detokenize", lambda: {"seqs": [[tiny.START] * 10**6]}),
        (
            "POST /",
            lambda: {
                "inputs": "\0" * 690,
                "parameters": {"best_of": 128, "top_k": 2, "decoder_input_details": True},
            },
        ),
    ],
    ids=range(5),
)
def test_a_request_takes_memory_near_the_size_of_its_answer(process, route, make_body):
    method, path = route.split()
    data = json.dumps(make_body(), separators=(",", ":"))
    growth, response = process.growth_during(
        lambda: requests.request(method, process.url + path, data=data, timeout=PATIENCE)
    )
    assert (response.status_code, len(response.content) > 3 * MIB) == (200, True)
    assert growth < 2 * len(response.content) + 8 * len(data) + 8 * MIB


@pytest.mark.parametrize(
    ("path", "make_body"),
    [
        ("/tokenize", lambda: {"inputs": "\U000e0101" * 996_000}),
        (COMPLETIONS, lambda: scored(16, n=128, logprobs=7)),
    ],
    ids=range(2),
)
def test_a_request_that_could_never_fit_is_refused_before_it_takes_much(process, path, make_body):
    data = json.dumps(make_body(), ensure_ascii=False).encode()
    growth, response = process.growth_during(
        lambda: requests.post(process.url + path, data=data, timeout=PATIENCE)
    )
    assert (response.status_code, "--request-memory" in response.text) == (413, True)
    assert growth < 32 * MIB


def test_the_parts_of_a_message_are_not_kept(process):
    def send():
        with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
            socket.linger, socket.rcvtimeo = 0, 1000 * PATIENCE
            socket.connect(process.endpoint)
            socket.send_multipart([bytes(MIB)] * 100, copy=False)
            return socket.recv()

    growth, frame = process.growth_during(send)
    assert (growth < 8 * MIB, b"one part, not 100" in frame) == (True, True)


def test_uploads_get_429_before_they_send_and_small_requests_go_on(server):
    with contextlib.ExitStack() as stack:
        uploads = [
            stack.enter_context(server.open("POST", COMPLETIONS, "", length=15 * MIB))
            for _ in range(80)
        ]
        uploads[-1].settimeout(5)
        refusal = uploads[-1].recv(1000)
        assert (refusal[:12], b"retry-after: 1" in refusal) == (b"HTTP/1.1 429", True)
        assert 0.5 < server.metrics()["lockstep_request_memory_usage_ratio"] <= 7 / 8
        assert server.post(COMPLETIONS, **SMALL).ok


@pytest.fixture(scope="module")
def _tight(tiny_model):
    with serve(tiny_model("llama"), request_memory="24MiB", stream_bind=ANY_PORT) as opened:
        yield opened


@pytest.fixture
def tight(_tight):
    yield _tight
    _tight.reset()


@contextlib.contextmanager
def nearly_full(server):
    """An upload holds all that large requests may use."""
    budget = server.service.budget
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(server.open("POST", COMPLETIONS, "", length=budget.max_share // 2))
        eventually(lambda: budget.used >= budget.max_share - 1)
        yield
    eventually(lambda: budget.used < MIB)


TEXT = "a " * 10_000
SIZED = {
    "chunked": ("POST", "/detokenize", lambda x: {"tokens": [5], "x": "a" * x * MIB}),
    "parsed": ("POST", "/detokenize", lambda x: {"tokens": [5], "x": [1.5] * x * 60_000}),
    "written": ("PUT", "/detokenize", lambda x: {"seqs": [[tiny.START] * x * 40_000]}),
    "tokenised": ("POST", "/tokenize", lambda x: {"prompt": TEXT * x}),
    "spans": ("POST", "/tokenize", lambda x: {"inputs": TEXT * x}),
    "texts": ("PUT", "/tokenize", lambda x: {"prompts": ["a", TEXT * x]}),
    "chat": ("POST", "/chat_tokenize", lambda x: {"messages": [HELLO[0] | {"content": TEXT * x}]}),
    "counted": ("POST", RESPONSES + "/input_tokens", lambda x: {"input": TEXT * x}),
    "scored": ("POST", COMPLETIONS, lambda x: scored(x, n=4, logprobs=20)),
    "biased": (
        "POST",
        COMPLETIONS,
        lambda x: SMALL | {"n": 12 * x, "stop_token_ids": [7] * 1024},
    ),
    "beams": (
        "PUT",
        "/api",
        lambda x: {"prompts": [[5]] * 6 * x, "beam_width": 32, "tokens_to_generate": 64},
    ),
}


@pytest.mark.parametrize("name", SIZED)
def test_each_use_of_memory_gets_429_while_it_must_wait_and_413_if_it_never_fits(tight, name):
    method, path, body_of = SIZED[name]

    def send(scale):
        data = json.dumps(body_of(scale)).encode()
        return tight.request(method, path, data=iter([data]) if name == "chunked" else data)

    with nearly_full(tight):
        assert send(1).status_code == 429
    assert send(1).status_code == 200
    refusal = send(10)
    assert (refusal.status_code, "--request-memory" in refusal.text) == (413, True)


def test_what_is_read_from_the_store_counts_too(tight):
    body = {"input": "a", "max_output_tokens": 1, "user": "u" * MIB}
    path = f"{RESPONSES}/{tight.post(RESPONSES, **body).json()['id']}"
    with nearly_full(tight):
        assert tight.get(path).status_code == 429
    assert tight.get(path).json()["user"] == body["user"]


def test_requests_that_fit_one_after_the_other_wait_to_be_tokenised(tight, monkeypatch):
    encode, entered, may_go_on = tight.model.tokenizer.encode, [], threading.Event()

    def slow_encode(text, **options):
        entered.append(text)
        assert may_go_on.wait(PATIENCE)
        return encode(text, **options)

    monkeypatch.setattr(tight.model.tokenizer, "encode", slow_encode)
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(tight.post, "/tokenize", prompt=TEXT * 2) for _ in range(2)]
        eventually(lambda: entered)
        assert tight.get("/health").ok
        with pytest.raises(TimeoutError):
            calls[0].result(0.1)
        assert (len(entered), calls[1].done()) == (1, False)
        may_go_on.set()
    assert [call.result().status_code for call in calls] == [200, 200]


def test_streams_that_are_read_hold_little_however_long_they_are(tight):
    """Together they say more than the budget could hold."""

    def count(_):
        response = tight.post(COMPLETIONS, prompt="a", stream=True, logprobs=4, **LONG)
        return sum(len(x["choices"][0]["logprobs"]["tokens"]) for x in frames(response)[:-1])

    with ThreadPoolExecutor(40) as pool:
        assert set(pool.map(count, range(40))) == {600}


# It reserves little, and grows to about 45% of what one request may have.
GROWING = {"prompt": "a", "n": 3, "max_tokens": 690, "logprobs": 20, "logit_bias": {"0": -100}}


def test_answers_that_outgrow_the_budget_together_do_not_all_fail(tiny_model):
    with serve(tiny_model("llama"), request_memory="16MiB") as server, ThreadPoolExecutor() as pool:
        server.puppet.allow(0)
        replies = [pool.submit(server.post, COMPLETIONS, **GROWING) for _ in range(3)]
        eventually(lambda: server.service.num_queued == 9)
        server.puppet.allow(None)
        assert sorted(reply.result().status_code for reply in replies) == [200, 200, 429]


def test_another_requests_scratch_ends_no_answer():
    budget = Budget(16 * MIB)
    answer, tokenising = Share(budget), Share(budget)
    tokenising.need_scratch(12 * MIB)
    answer.take(8 * MIB, is_under_way=True)
    with pytest.raises(ApiError, match="limit"):
        Share(budget).take(MIB)


def test_unread_streams_are_cut_short_with_an_error_and_shut_out_no_small_request(tight):
    budget = tight.service.budget
    with contextlib.ExitStack() as stack:
        tight.puppet.allow(0)
        socks = [stack.enter_context(tight.open("POST", CHAT, WORDY, 4096)) for _ in range(30)]
        statuses = [sock.recv(12)[-3:] for sock in socks]
        tight.puppet.allow(None)
        eventually(lambda: tight.service.num_queued == 0)
        assert ({*statuses}, budget.used <= budget.max_share) == ({b"200", b"429"}, True)
        assert tight.post(COMPLETIONS, **SMALL).ok
        accepted = (sock for sock, status in zip(socks, statuses, strict=True) if status == b"200")
        texts = (stack.enter_context(sock.makefile("rb")).read() for sock in accepted)
        *_, error, done = re.findall(rb"data: (.*)", next(x for x in texts if b'"error"' in x))
    assert (json.loads(error)["error"]["code"], done) == ("overloaded", b"[DONE]")


@pytest.fixture
def lose_patience(monkeypatch):
    return lambda: monkeypatch.setattr("lockstep.server.memory.CLIENT_TIMEOUT_SECONDS", 0.05)


def test_a_client_that_never_reads_does_not_keep_its_memory(tight, lose_patience):
    tight.puppet.allow(0)
    with tight.open("POST", CHAT, WORDY, 4096), bare(tight, rcvhwm=1, rcvbuf=4096) as deaf:
        for id in range(16):
            params = {"prompt_logprobs": 20, "n": 4, "max_tokens": 1}
            deaf.send("submit", id=id, prompt=[5] * 600, params=params)
        eventually(lambda: tight.service.num_queued == 8 + 16 * 4)
        lose_patience()
        tight.puppet.allow(None)
        eventually(lambda: tight.service.budget.used == 0)


def test_an_upload_that_trickles_in_does_not_keep_its_memory(tight, lose_patience):
    def is_cut_off():
        with contextlib.suppress(ConnectionError):
            sock.sendall(b" ")
            return False
        return True

    with tight.open("POST", COMPLETIONS, "", length=MIB) as sock:
        eventually(lambda: tight.service.budget.used == MIB)
        lose_patience()
        eventually(is_cut_off)
        eventually(lambda: tight.service.budget.used == 0)


def test_a_request_that_has_ended_is_freed_without_the_collector(tight):
    """Its memory is given to others at once, and a large body does not set the collector off."""
    gc.collect()
    gc.freeze()  # so that other tests' objects are not listed
    gc.disable()
    try:
        for method, path, body_of in SIZED.values():
            for body in (body_of(1), body_of(10), body_of(1) | {"temprature": 1}, [1]):
                tight.request(method, path, body)
        tight.puppet.failing_prompt = tight.ids("a")
        for stream in (False, True):
            tight.post(COMPLETIONS, prompt="a", stream=stream)
            tight.post(COMPLETIONS, prompt="b", stream=stream)
            tight.post("/", inputs="b", parameters={"max_new_tokens": 2}, stream=stream)
            tight.post(RESPONSES, input="a", max_output_tokens=2, stream=stream)
            tight.post(RESPONSES, input="a", previous_response_id="none", stream=stream)
            with tight.open("POST", CHAT, WORDY | {"stream": stream}):
                eventually(lambda: tight.service.num_queued > 0)
            eventually(lambda: tight.service.num_queued == 0)
        for prompt in ("b", "", "b" * MIB):
            ask(tight, prompt, SamplingParams(max_tokens=2))
        tight.reset()
        eventually(lambda: not any(issubclass(type(x), Ticket | Run) for x in gc.get_objects()))
    finally:
        gc.enable()


def test_the_streams_messages_share_the_budget(tight):
    params = SamplingParams(max_tokens=1, prompt_logprobs=20, n=4)
    with connect(tight) as client:
        with nearly_full(tight):
            assert [chunk.code for chunk in ask(tight, [5] * 600, params)] == ["overloaded"]
            id = client.submit("a" * MIB)
            eventually(lambda: any(peer.is_busy for peer in [*tight.listener.stream.peers]))
        assert read_all(client)[id][-1].code == "context_length_exceeded"
    assert ask(tight, [5] * 600, params)[-1].finish_reason == "length"
    assert [chunk.code for chunk in ask(tight, "a" * 6 * MIB)] == ["too_large"]


def test_the_default_budget_keeps_to_the_free_memory(tiny_model, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 400 * MIB)
    with serve(tiny_model("llama")) as server:
        assert server.service.budget.limit == 100 * MIB


def test_a_batch_and_its_audit_do_not_depend_on_the_budget(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("lockstep.server.service.default_limit", lambda _: 1000)
    source = write(tmp_path / "in.jsonl", [line("a", **scored(2, n=2, max_tokens=5))])
    batch(tiny_model("llama"), source, tmp_path / "out.jsonl")
    assert read(tmp_path / "out.jsonl")[0]["error"] is None
    assert verdicts(audit(tiny_model("llama"), tmp_path)) == ["confirmed"]


def test_a_text_that_is_written_in_pieces_is_whole(server):
    text = 'a🐔"\n' * 3000  # with characters that span two pieces
    ids = server.ids(text)
    assert len(ids) > 4 * 4096
    assert server.post("/detokenize", tokens=ids).json() == {"prompt": text}
    cut = server.put("/detokenize", seqs=[ids[:-3], []]).json()
    assert cut == {"text": [text[:-3] + "\ufffd", ""]}


def test_requests_leave_no_cycles_for_the_collector(tiny_model):
    """The server collects seldom, so they would pile up with all that they hold."""

    def ask_all(server, title):
        schema = {"title": title, "anyOf": [{"type": "integer"}, {"type": "null"}]}
        assert server.post(CHAT, messages=HELLO, max_tokens=2, guided_json=schema).ok
        assert server.post(RESPONSES, input="a", max_output_tokens=2, stream=True).content
        assert server.post("/v1/messages", messages=HELLO, max_tokens=2, stream=True).content
        assert server.post("/generate", inputs="a", parameters={"max_new_tokens": 2}).ok
        ask(server, "a", SamplingParams(max_tokens=2))
        eventually(lambda: not server.listener.stream.peers)
        gc.collect()

    with serve(tiny_model("llama"), stream_bind=ANY_PORT) as server:
        ask_all(server, "first")
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            ask_all(server, "second")
        finally:
            gc.set_debug(0)
            left, gc.garbage[:] = gc.garbage[:], []
    assert [x for x in left if str(getattr(x, "__module__", "")).startswith("lockstep")] == []
