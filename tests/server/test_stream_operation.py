"""The public stream's key, limits and addresses, its bad clients, and its server's end."""

import contextlib
import logging
import resource
import socket
import stat
import time
from urllib.parse import urlsplit

import msgspec
import psutil
import pytest
import requests
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep import OptionError, SamplingParams
from lockstep.stream import Client, StreamError
from support.bits import bits
from support.command import started
from support.serving import PATIENCE, eventually, serve
from support.streams import ANY_PORT, ask, bare, connect, joined, read_all

SHORT = SamplingParams(max_tokens=5, ignore_eos=True, seed=1)
LIMITS = {
    "max_body_size": "2MiB",
    "max_text_length": 100,
    "max_json_depth": 8,
    "max_n": 3,
    "max_beam_width": 2,
    "max_stop_strings": 1,
    "max_alternatives": 4,
    "max_input_tokens": 50,
    "max_queue": 4,
}


@pytest.fixture(scope="module")
def _server(tiny_model, tmp_path_factory):
    endpoint = f"ipc://{tmp_path_factory.mktemp('ipc')}/s"
    with serve(tiny_model("llama"), stream_bind=endpoint, **LIMITS) as opened:
        yield opened
        eventually(lambda: not opened.listener.stream.peers)


def is_served(server):
    return len(joined(ask(server, [1], SHORT), "tokens")) == 5


def packed(**values):
    return msgspec.msgpack.encode({"version": 1} | values)


@pytest.mark.parametrize(
    ("values", "code", "cause"),
    [
        ({"params": {"n": 4}}, "validation", "--max-n"),
        ({"params": {"stop": ["a", "b"]}}, "validation", "--max-stop-strings"),
        ({"params": {"logprobs": 5}}, "validation", "--max-alternatives"),
        ({"params": {"prompt_logprobs": 5}}, "validation", "--max-alternatives"),
        ({"params": {"stop_token_ids": [1] * 1025}}, "validation", "to 1024"),
        ({"params": {"max_tokens": 700}}, "context_length_exceeded", "context of 700"),
        ({"params": {"temperature": float("nan")}}, "validation", "temperature must be"),
        ({"params": {"temprature": 1}}, "validation", "'temprature'"),
        ({"params": {"json_schema": r'{"type": "\ud800"}'}}, "validation", "surrogate"),
        ({"params": []}, "validation", "params must be a map"),
        ({"parms": {}}, "validation", "'parms'"),
        ({"beam_width": 3, "params": {"max_tokens": 2}}, "validation", "--max-beam-width"),
        ({"beam_width": 2}, "validation", "max_tokens must be"),
        ({"beam_width": 2, "params": {"max_tokens": 2, "n": 2}}, "validation", "leave out n"),
        ({"beam_width": 2, "prompt": [1] * 51}, "context_length_exceeded", "--max-input-tokens"),
        ({"length_penalty": 2}, "validation", "needs a beam_width"),
        ({"cache_salt": 1}, "validation", "cache_salt"),
        ({"prompt": None}, "validation", "needs a prompt"),
        ({"prompt": []}, "validation", "empty"),
        ({"prompt": [405]}, "validation", "from 0 to 404"),
        ({"prompt": [{"role": "user"}, 1]}, "validation", "message"),
        ({"prompt": [{(1,): 2}]}, "validation", "that JSON can hold"),
        ({"prompt": [1] * 51}, "context_length_exceeded", "--max-input-tokens"),
        ({"prompt": "a" * 101}, "context_length_exceeded", "--max-text-length"),
        ({"prompt": "a" * (2 << 20)}, "too_large", "--max-body-size"),
        ({"prompt": [[]] * 1_100_000}, "too_large", "values"),
        ({"prompt": [[[[[[[[1]]]]]]]]}, "malformed", "--max-json-depth"),
        ({"prompt": b"bytes"}, "malformed", "no binary"),
        ({"prompt": msgspec.Raw(b"\xa1\xff")}, "malformed", "UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_submission_gets_one_entry_that_names_the_cause(server, values, code, cause):
    with bare(server) as client:
        client.send("submit", id=7, **{"prompt": [1]} | values)
        (entry,) = client.entries()
    assert (entry["id"], entry["seq"], entry["code"]) == (7, 0, code)
    assert cause in entry["error"]


def test_malformed_messages_harm_not_even_their_own_connection(server):
    server.puppet.allow(0)
    with bare(server) as client:
        client.send("submit", id=1, prompt=[1], params={"max_tokens": 5, "ignore_eos": True})
        for parts, code in [
            ([b""], "malformed"),
            ([b"\xc1"], "malformed"),
            ([b'{"version": 1}'], "malformed"),
            ([b"\xdd\xff\xff\xff\xff"], "malformed"),
            ([b"\x81\xa1a" + b"\x91" * 1_000_000], "malformed"),
            ([packed(type="hello")[:-1]], "malformed"),
            ([packed(type="hello") + b"\0"], "malformed"),
            ([b"", packed(type="hello")], "malformed"),
            ([packed(type="goodbye")], "malformed"),
            ([packed(type="cancel")], "malformed"),
            ([packed(type="submit", id=-1)], "malformed"),
            ([packed(type="submit", id=1, prompt=[2])], "malformed"),
            ([packed(type="hello", version=2)], "version"),
        ]:
            client.socket.send_multipart(parts)
            assert client.receive()["code"] == code
        server.puppet.allow(None)
        assert sum(len(entry["tokens"]) for entry in client.entries()) == 5


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 500) | st.floats() | st.text(max_size=40),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from([1, "role", "content"]), inner),
    max_leaves=5,
)


def test_no_value_in_any_place_meets_a_bug(server):
    @settings(max_examples=150)
    @given(st.sampled_from(["prompt", "beam_width", *SamplingParams.__annotations__]), _VALUES)
    def check(name, value):
        values = {"prompt": [1], "params": {"max_tokens": 1}}
        (values if name in ("prompt", "beam_width") else values["params"])[name] = value
        client.send("submit", id=0, **values)
        assert client.entries()[-1].get("code") in (None, "validation", "context_length_exceeded")

    with bare(server) as client:
        check()


@pytest.mark.parametrize("opening", [b"\xff" + bytes(8) + b"\x7f\x03", b"POST / HTTP/1.1\r\n"])
def test_bytes_that_are_not_zeromq_end_only_their_connection(server, opening):
    with socket.socket(socket.AF_UNIX) as stranger:
        stranger.settimeout(PATIENCE)
        stranger.connect(server.listener.stream.endpoint.removeprefix("ipc://"))
        stranger.sendall(opening + b"nonsense" * 20)
        with contextlib.suppress(ConnectionResetError):
            while stranger.recv(100):
                pass
    assert is_served(server)


def test_a_message_far_too_large_ends_only_its_connection(server):
    with bare(server) as client, client.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as ends:
        client.socket.send(bytes(4 << 20))
        assert ends.poll(1000 * PATIENCE)
    assert is_served(server)


def test_the_queue_is_shared_with_http_and_a_client_that_leaves_frees_it(server):
    server.puppet.allow(0)
    with connect(server) as client:
        for _ in range(2):
            client.submit([1], SamplingParams(n=2, ignore_eos=True))
        eventually(lambda: server.service.num_queued == 4)
        assert server.post("/v1/completions", prompt="a").status_code == 429
        assert [chunk.code for chunk in ask(server, [1])] == ["overloaded"]
    eventually(lambda: server.service.num_queued == 0)  # though it was sent no token


def test_a_client_that_sends_heartbeats_stays_connected(server):
    with (
        bare(server, heartbeat_ivl=10, heartbeat_timeout=500) as client,
        client.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as ends,
    ):
        assert not ends.poll(800)
        client.send("hello")
        assert "server" in client.receive()


def test_a_client_that_never_reads_is_cut_off_and_loses_nothing_unawares(server, monkeypatch):
    monkeypatch.setattr(server.service.budget, "max_share", 1 << 20)
    params = {"max_tokens": 600, "ignore_eos": True, "logprobs": 4}
    with bare(server, rcvhwm=1, rcvbuf=4096) as deaf:
        deaf.send("submit", id=0, prompt=[1], params=params)
        while server.metrics().get(("tgi_request_failure", "too_slow")) is None:
            if server.service.num_queued == 0:
                deaf.send("submit", id=time.monotonic_ns(), prompt=[1], params=params)
            assert is_served(server)
        assert is_served(server)
        assert server.post("/v1/completions", prompt="a", max_tokens=2).ok
        by_id = {}
        while "error" not in (frame := deaf.receive()):
            for entry in frame["entries"]:
                by_id.setdefault(entry["id"], []).append(entry)
    assert frame["code"] == "too_slow"
    for entries in by_id.values():
        assert [entry["seq"] for entry in entries] == list(range(len(entries)))
        is_whole = sum(len(entry["tokens"]) for entry in entries) == 600
        assert entries[-1]["done"]
        assert is_whole or entries[-1]["code"] in ("too_slow", "overloaded")


def test_a_late_reader_gets_every_frame_and_one_that_leaves_unread_is_forgotten(server):
    peers, num_hellos = server.listener.stream.peers, 3000  # more than the sockets hold
    for reads in (True, False):
        eventually(lambda: not peers)
        with bare(server, rcvhwm=1) as client:
            before = server.metrics()["tgi_request_success"]
            for _ in range(num_hellos):
                client.send("hello")
            client.send("submit", id=0, prompt=[1], params={"max_tokens": 5, "ignore_eos": True})
            eventually(lambda: server.metrics()["tgi_request_success"] > before)  # noqa: B023
            assert len(peers) == 1
            if reads:
                assert all("server" in client.receive() for _ in range(num_hellos))
                assert sum(len(entry["tokens"]) for entry in client.entries()) == 5
    eventually(lambda: not peers)


def test_a_submission_is_in_the_metrics_and_the_log_without_its_text(server, caplog):
    before = server.metrics()
    with caplog.at_level(logging.INFO, "lockstep.server"):
        num_prompt_tokens = ask(server, "a secret", SHORT)[0].prompt_length
        ask(server, "a secret" * 20)
        after = server.metrics()
    answered, refused = caplog.messages
    assert " stream 0 " in answered
    assert answered.endswith(f"tokens={num_prompt_tokens}+5 seed=1")
    assert refused.endswith("context_length_exceeded")
    assert "secret" not in caplog.text
    for name, change in {
        "lockstep_generated_tokens_total": 5,
        "lockstep_prompt_tokens_total": num_prompt_tokens,
        "lockstep_time_to_first_token_seconds_count": 1,
        "tgi_request_success": 1,
        "tgi_request_count": 2,
    }.items():
        assert after[name] - before[name] == change


def test_the_api_key_is_needed_where_there_is_one(tiny_model, server):
    with serve(tiny_model("llama"), stream_bind=ANY_PORT, api_key="k3y") as locked:
        for key, cause in [(None, "needs its API key"), ("k3", "has another API key")]:
            with pytest.raises(StreamError, match=cause) as caught:
                connect(locked, api_key=key)
            assert caught.value.code == "invalid_api_key"
        with (
            bare(locked) as keyless,
            bare(locked, plain_username=b"k3y", plain_password=b"no") as wrong,
            bare(locked, plain_username=b"anyone", plain_password=b"k3y") as right,
            connect(locked, api_key="k3y") as client,
        ):
            for stranger in (keyless, wrong):
                with contextlib.suppress(zmq.Again):  # it has been turned away already
                    stranger.socket.send(packed(type="submit", id=0, prompt=[1]), zmq.DONTWAIT)
            right.send("hello")
            assert "server" in right.receive()
            id = client.submit([1], SHORT)
            assert len(joined(read_all(client)[id], "tokens")) == 5
        assert locked.puppet.num_results == 5
    connect(server, api_key="one that is not needed").close()


@pytest.mark.parametrize("timeout", [PATIENCE, 0])
def test_draining_finishes_what_was_accepted_until_its_timeout(tiny_model, timeout):
    with serve(tiny_model("llama"), stream_bind=ANY_PORT, drain_timeout=timeout) as server:
        server.puppet.allow(0)
        with connect(server) as client:
            id = client.submit([1], SamplingParams(max_tokens=600, ignore_eos=True))
            eventually(lambda: server.service.engine.load.num_waiting == 1)
            server.listener.should_exit = True
            eventually(lambda: not server.listener.servers[0].is_serving())
            if timeout:
                late = client.submit([1])
                assert [(x.id, x.code) for x in next(client.frames())] == [(late, "unavailable")]
            while timeout == 0 and server.service.engine.why_stopped is None:
                server.puppet.allow(1)
                time.sleep(0.05)
            server.puppet.allow(None)
            chunks = read_all(client)[id]
            ending = len(joined(chunks, "tokens")) == 600, chunks[-1].code
            assert ending == ((True, None) if timeout else (False, "unavailable"))
            with pytest.raises(StreamError, match="has closed the connection"):  # noqa: PT012
                while True:
                    client.submit([1])
                    read_all(client)


def test_a_client_says_why_it_cannot_connect(server):
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        endpoint = f"tcp://127.0.0.1:{own.getsockname()[1]}"
        with pytest.raises(StreamError, match="cannot connect"):
            Client(endpoint)
        own.listen()
        with pytest.raises(StreamError, match=r"has said nothing for 0\.05 s"):
            Client(endpoint, timeout=0.05)
    with pytest.raises(StreamError, match="not a Lockstep stream"):
        Client(f"tcp://{urlsplit(server.url).netloc}")
    with pytest.raises(OptionError, match="tcp://HOST:PORT or ipc://PATH"):
        Client(server.url)
    (client := connect(server)).close()
    with pytest.raises(StreamError, match="is closed"):
        client.submit([1])


def test_a_socket_file_is_private_and_replaces_only_a_stale_one(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind("s")
    (tmp_path / "notes").write_text("mine")
    with serve(tiny_model("llama"), stream_bind="ipc://s") as server:
        assert stat.S_IMODE((tmp_path / "s").stat().st_mode) == 0o600
        for options, cause in [
            ({"stream_bind": "ipc://s"}, "in use"),
            ({"stream_bind": "ipc://notes"}, "a file that is no socket"),
            ({"stream_bind": "ipc://no/folder"}, "No such file"),
            ({"stream_bind": "ipc://" + "s" * 108}, "to 107"),
            ({"stream_bind": "ipc://@abstract"}, "must be tcp://"),
            ({"stream_bind": "tcp://127.0.0.1:65536"}, "to 65535"),
            ({"stream_bind": f"tcp://{urlsplit(server.url).netloc}"}, "already in use"),
            ({"stream_bind": ANY_PORT, "api_key": "k" * 256}, "to 255"),
        ]:
            with pytest.raises(OptionError, match=cause), serve("no/model", **options):
                pass
        assert is_served(server)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"notes": "mine"}


def test_more_connections_than_the_soft_limit_of_open_files_harm_no_one(tiny_model, tmp_path):
    path, usual = str(tmp_path / "s"), resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, usual)
        resource.setrlimit(resource.RLIMIT_NOFILE, (300, usual[1]))  # the server inherits it
        arguments = [tiny_model("llama"), "--port", 0, "--stream-bind", f"ipc://{path}"]
        stack.enter_context(started(*arguments))
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)
        for _ in range(300):
            stack.enter_context(socket.socket(socket.AF_UNIX)).connect(path)
        client = stack.enter_context(Client(f"ipc://{path}"))
        id = client.submit([1], SHORT)
        assert len(joined(read_all(client)[id], "tokens")) == 5


def test_a_second_ctrl_c_ends_the_drain_and_tells_the_client(tiny_model):
    with serve(tiny_model("llama"), stream_bind=ANY_PORT) as server, connect(server) as client:
        server.puppet.allow(0)
        id = client.submit([1], SHORT)
        eventually(lambda: server.service.engine.load.num_waiting == 1)
        server.listener.should_exit = server.listener.force_exit = True
        assert [chunk.code for chunk in read_all(client)[id]] == ["unavailable"]


def test_a_waiting_client_hears_that_the_server_lives(server):
    server.puppet.allow(0)
    with bare(server) as client:
        client.send("submit", id=0, prompt=[1])
        assert msgspec.msgpack.decode(client.socket.recv()) == {"version": 1}


def test_killing_the_worker_changes_no_token_and_killing_the_server_is_an_error(tiny_model, llm):
    params = SamplingParams(max_tokens=600, ignore_eos=True, temperature=1, seed=5, n=4)
    arguments = [tiny_model("llama"), "--port", 0, "--stream-bind", ANY_PORT, "--threads", 1]
    with started(*arguments) as (process, url, banner):
        endpoint = banner.partition("\nstream ")[2].split()[0]
        (worker,) = psutil.Process(process.pid).children()

        def metrics():
            return requests.get(url + "/metrics", timeout=PATIENCE).text

        with Client(endpoint) as client:
            while True:  # again only if a busy machine let the answer finish first
                id = client.submit("The river", params)
                chunks = next(client.frames())
                worker.suspend()
                if "lockstep_answers_running 4" in metrics():
                    break
                worker.resume()
                read_all(client)
            worker.kill()
            chunks += read_all(client)[id]
            assert "lockstep_worker_restarts_total 1" in metrics()

            psutil.Process(process.pid).suspend()
            client.submit("The river", params)
            process.kill()
            with pytest.raises(StreamError, match="has closed the connection"):
                read_all(client)
    assert [chunk.seq for chunk in chunks] == list(range(len(chunks)))
    for index, answer in enumerate(llm.generate("The river", params)):
        assert joined(chunks, "tokens", index) == answer.token_ids
        assert bits(joined(chunks, "logprobs", index)) == bits(answer.logprobs)
