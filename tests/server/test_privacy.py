"""What one client may learn of another, and who may reach a server at all."""

import json
import logging
import re

import pytest
import requests

from lockstep import FunctionServer, OptionError
from lockstep.server.starting import open_server, parse_options
from support.auditing import audit, verdicts
from support.batches import CHAT, COMPLETIONS, RESPONSES
from support.command import started
from support.formats import HELLO
from support.serving import PATIENCE, eventually, serve

TEXT = "What the first client wrote is long enough to fill some pages of the cache. " * 3
CREDENTIALS = ["authorization", "api-key", "x-api-key", "x-cache-salt"]
MESSAGES = [{"role": "user", "content": TEXT}]


@pytest.mark.parametrize("header", CREDENTIALS)
@pytest.mark.parametrize(
    ("method", "url", "body"),
    [
        ("POST", COMPLETIONS, {"prompt": TEXT, "max_tokens": 1}),
        ("POST", CHAT, {"messages": MESSAGES, "max_tokens": 1}),
        ("POST", RESPONSES, {"input": TEXT, "max_output_tokens": 1}),
        ("POST", "/generate", {"inputs": TEXT, "parameters": {"max_new_tokens": 1}}),
        ("PUT", "/api", {"prompts": [TEXT], "tokens_to_generate": 1}),
    ],
)
def test_the_prefix_cache_is_the_callers_own(server, header, method, url, body):
    def is_cached(name):
        before = server.service.metrics.num_cached_tokens
        assert server.request(method, url, body, headers={header: f"Bearer {name}{url}"}).ok
        return server.service.metrics.num_cached_tokens > before

    assert [is_cached(name) for name in "abab"] == [False, False, True, True]


@pytest.mark.parametrize("header", CREDENTIALS)
def test_a_stored_response_is_its_callers(server, header):
    mine, short = {header: "Bearer a"}, {"max_output_tokens": 1, "temperature": 0}
    stored = server.request("POST", RESPONSES, {"input": "Hi", **short}, headers=mine).json()
    path = f"{RESPONSES}/{stored['id']}"
    uses = [
        ("GET", path, None),
        ("GET", f"{path}/input_items", None),
        ("POST", RESPONSES, {"input": "a", "previous_response_id": stored["id"], **short}),
        ("POST", RESPONSES, {"input": [{"id": stored["output"][0]["id"]}], **short}),
        ("POST", f"{RESPONSES}/input_tokens", {"previous_response_id": stored["id"]}),
        ("DELETE", path, None),
    ]
    for headers, status in [({header: "Bearer b"}, 404), ({}, 404), (mine, 200)]:
        assert {server.request(*use, headers=headers).status_code for use in uses} == {status}


def test_a_new_api_key_keeps_the_stored_responses(tiny_model, tmp_path):
    body = {"input": "Hi", "max_output_tokens": 1}
    with serve(tiny_model("llama"), store=tmp_path / "store", api_key="old") as server:
        stored = server.request("POST", RESPONSES, body, headers={"authorization": "Bearer old"})
    with serve(tiny_model("llama"), store=tmp_path / "store", api_key="new") as server:
        path = f"{RESPONSES}/{stored.json()['id']}"
        assert server.get(path, headers={"authorization": "Bearer new"}).json() == stored.json()


def test_the_log_has_no_id_of_a_stored_response(tiny_model, caplog):
    with caplog.at_level(logging.INFO), serve(tiny_model("llama"), log_prompts=True) as server:
        stored = server.post(RESPONSES, input="Hi", max_output_tokens=1, temperature=0).json()
        ids = stored["id"], stored["output"][0]["id"]
        for path in (f"{RESPONSES}/{ids[0]}", f"/responses/{ids[0]}/mistyped"):
            server.get(path)
        again = {"input": [{"id": ids[1]}], "previous_response_id": ids[0], "max_output_tokens": 1}
        assert server.post(RESPONSES, **again).ok
        eventually(lambda: caplog.text.count(f"POST {RESPONSES} 200") == 2)
    assert f"GET {RESPONSES}/resp_" in caplog.text
    assert [id for id in ids if id.rpartition("_")[2] in caplog.text] == []


def test_neither_the_log_nor_a_recording_keeps_a_secret(tiny_model, tmp_path, caplog):
    tool = {"type": "mcp", "server_label": "a", "server_url": "https://a.invalid/?key=hunter1"}
    tool |= {"authorization": "hunter2", "headers": {"x-key": "hunter3"}}
    options = {"log_prompts": True, "record": tmp_path}
    with caplog.at_level(logging.INFO), serve(tiny_model("llama"), **options) as server:
        body = {"input": "Hi", "max_output_tokens": 2, "tools": [tool], "cache_salt": "hunter4"}
        assert server.post(RESPONSES, **body, mcp_servers=[{"authorization_token": "hunter5"}]).ok
        server.post("/generate", inputs="Hi", parameters={"cache_salt": "hunter6"})
        own = {"name": "f", "parameters": {"properties": {"url": {}, "headers": {}}}}
        fetch = [{"type": "function", **own}], [{"type": "function", "function": own}]
        assert server.post(RESPONSES, **body | {"tools": fetch[0]}).ok
        assert server.post(CHAT, messages=HELLO, max_tokens=1, tools=fetch[1]).ok
    assert '"input": "Hi"' in caplog.text
    assert "hunter" not in "".join([caplog.text, *(x.read_text() for x in tmp_path.iterdir())])
    assert verdicts(audit(tiny_model("llama"), tmp_path)) == ["confirmed"] * 3


@pytest.mark.parametrize(
    "options",
    [{"host": "0.0.0.0"}, {"host": "0"}, {"stream_bind": "tcp://*:0"}],
    ids=json.dumps,
)
def test_beyond_loopback_it_needs_a_key_or_a_flag(options):
    def begin(**more):
        def stop(_):
            raise InterruptedError  # before any request could be answered

        with open_server(stop, *parse_options({"port": 0} | options | more, "name")):
            pass

    with pytest.raises(OptionError, match=r"LOCKSTEP_API_KEY.*--no-api-key"):
        begin()
    for more in ({"api_key": "k"}, {"no_api_key": True}):
        with pytest.raises(InterruptedError):
            begin(**more)


def test_the_key_is_read_from_its_variable(tiny_model, monkeypatch):
    def statuses(url):
        keys = [{}, {"authorization": "Bearer tgi"}, {"authorization": "Bearer own"}]
        return [requests.get(url + "/info", headers=x, timeout=PATIENCE).status_code for x in keys]

    monkeypatch.setenv("LOCKSTEP_API_KEY", "own")
    with started(tiny_model("llama"), "--port", 0, API_KEY="tgi") as (_, url, _):
        assert statuses(url) == [401, 401, 200]
    with FunctionServer(lambda *_: 0, tiny_model("llama"), port=0) as server:
        assert statuses(server.url) == [401, 401, 200]
    monkeypatch.setenv("LOCKSTEP_API_KEY", "")
    with pytest.raises(OptionError, match="LOCKSTEP_API_KEY is empty"):
        FunctionServer(lambda *_: 0, tiny_model("llama"), port=0)


def test_no_page_loads_anything_from_elsewhere(server):
    pages = [server.get(path) for path in ("/docs", "/redoc", "/ui")]
    assert [page.status_code for page in pages] == [404, 404, 200]
    assert not re.search(r'(src|href)="(https?:)?//', pages[-1].text)
