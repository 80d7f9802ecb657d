"""Stored responses: in memory, and in a file that must outlast crashes and releases."""

import asyncio
import contextlib
import logging
import os
import sqlite3
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests

from lockstep import OptionError
from lockstep.server.openai.responses.database import open_database
from support.command import started
from support.disks import small_disk
from support.responses import (
    checked,
    client_of,
    create,
    gist,
    input_items,
    refusal,
    stream,
    text_of,
)
from support.serving import PATIENCE, eventually, serve

PATH = "/v1/responses"
# Never change it: it stands for the files that users have.
VERSION_1 = Path(__file__).parents[1] / "data" / "store-v1.sql"
BULK = {str(key): "x" * 500 for key in range(16)}  # 8 KB that take no tokens


def ask(server, text="a", after=None, **body):
    return create(server, input=text, previous_response_id=after, max_output_tokens=2, **body)["id"]


def is_stored(server, id):
    return server.get(f"{PATH}/{id}").status_code == 200


def run_sql(path, script):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def test_the_sdk_retrieves_pages_and_deletes(server):
    client, options = client_of(server), {"model": "", "max_output_tokens": 2}
    responses, server = client.responses, server.as_caller(client.auth_headers)
    twins = [{"id": "mine", "role": "user", "content": text} for text in "ab"]
    first = responses.create(input=twins, **options)
    second = responses.create(input="c", previous_response_id=first.id, **options)
    assert responses.retrieve(second.id) == second
    items = list(responses.input_items.list(second.id, limit=1, order="asc"))
    assert [item.content[0].text for item in items] == ["a", "b", first.output_text, "c"]
    assert (items[0].id, items[2].id) == ("mine", first.output[0].id)
    assert list(responses.input_items.list(second.id, limit=3)) == items[::-1]
    page = input_items(server, second.id, after=items[3].id, limit=2)
    assert (page["first_id"], page["last_id"], page["has_more"]) == (items[2].id, items[1].id, True)
    assert input_items(server, second.id, after="mine")["data"] == []
    for query, cause in [("limit=0", "limit"), ("order=up", "order"), ("after=x", "no input item")]:
        assert cause in refusal(server.get(f"{PATH}/{second.id}/input_items?{query}"))
    responses.delete(second.id)
    for method in ("GET", "DELETE"):
        assert "not in the store" in refusal(server.request(method, f"{PATH}/{second.id}"), 404)


def test_what_was_not_stored_cannot_be_continued_or_referred_to(server):
    unstored = create(server, input="a", store=False, max_output_tokens=2)
    ask(server, [{"id": "mine", "role": "user", "content": "a secret"}])
    for body in [
        {"input": "a", "previous_response_id": unstored["id"]},
        {"input": "a", "previous_response_id": ""},
        {"input": [{"id": unstored["output"][0]["id"]}]},
        {"input": [{"id": "mine"}]},
    ]:
        assert "not in the store" in refusal(server.post(PATH, **body), 404)


def test_references_count_as_part_of_the_body(server):
    items = [{"role": "user", "content": "a" * 4000}, {"role": "assistant", "content": ""}]
    id = ask(server, [*items, {"role": "user", "content": "a"}], truncation="auto")
    reference = {"id": input_items(server, id)["last_id"]}
    assert "--max-body-size" in refusal(server.post(PATH, input=[reference] * 5000), 413)


def test_a_deleted_ancestor_is_erased_and_named(tiny_model, tmp_path):
    with serve(tiny_model("llama"), store=str(path := tmp_path / "store")) as server:
        first = ask(server, "a secret")
        last = ask(server, after=ask(server, after=first))
        assert b"a secret" in path.read_bytes()
        server.request("DELETE", f"{PATH}/{first}")
        assert b"a secret" not in path.read_bytes()
        assert is_stored(server, last)
        for reply in [
            server.post(PATH, input="a", previous_response_id=last),
            server.get(f"{PATH}/{last}/input_items"),
        ]:
            assert f"'{first}', which '{last}' continues, is not" in refusal(reply, 404)


def test_a_chain_takes_the_room_of_its_own_items(tiny_model, tmp_path):
    with serve(tiny_model("llama"), store=str(path := tmp_path / "store")) as server:
        id = None
        for number in range(12):
            id = ask(server, f"question {number}.", id, return_token_ids=True)
    data = path.read_bytes()
    assert (data.count(b"question 0."), b"token_ids" in data) == (1, False)


def test_memory_loses_the_oldest_but_never_an_ancestor(tiny_model, caplog):
    with serve(tiny_model("llama"), store_size="128KiB") as server:
        chain, others = [ask(server, metadata=BULK)], []
        with caplog.at_level(logging.WARNING, "lockstep.server"):
            for _ in range(5):
                others += [ask(server, metadata=BULK) for _ in range(4)]
                chain.append(ask(server, after=chain[-1], metadata=BULK))
        assert len(caplog.messages) == 1
        kept = [is_stored(server, id) for id in others]
        assert (kept == sorted(kept), kept[0], kept[-1]) == (True, False, True)
        assert len(input_items(server, chain[-1])["data"]) == 11
        assert "--store-size" in refusal(server.get(f"{PATH}/{others[0]}"), 404)

        too_large = server.post(PATH, input="a", user="x" * 200_000, max_output_tokens=1)
        assert "limit of 128 KiB" in refusal(too_large, 507)
        assert [is_stored(server, id) for id in others] == kept


def test_memory_keeps_a_response_while_it_is_being_continued(tiny_model):
    with serve(tiny_model("llama"), store_size="128KiB") as server, ThreadPoolExecutor(1) as pool:
        oldest, other = ask(server, metadata=BULK), ask(server, metadata=BULK)
        server.puppet.allow(0)
        running = pool.submit(ask, server, after=oldest)
        eventually(
            lambda: server.service.engine.load.num_running + server.service.engine.load.num_waiting
        )
        for number in range(20):  # as other requests do when they finish
            response = {"id": str(number), "previous_response_id": None, "output": [], **BULK}
            asyncio.run(server.service.store.save("", response, [], ()))
        server.puppet.allow(None)
        assert len(input_items(server, running.result())["data"]) == 3
        assert not is_stored(server, other)


def test_a_file_at_its_limit_refuses_and_loses_nothing(tiny_model, tmp_path):
    with serve(tiny_model("llama"), store=str(tmp_path / "store"), store_size="64KiB") as server:
        ids = [ask(server), ask(server, user="x" * 70_000)]
        num_steps = server.puppet.num_steps
        reply = server.post(PATH, input="a", stream=True)
        assert "delete some responses" in refusal(reply, 507)
        assert (server.puppet.num_steps, reply.headers["x-should-retry"]) == (num_steps, "false")
        ask(server, store=False)
        assert all(is_stored(server, id) for id in ids)
        server.request("DELETE", f"{PATH}/{ids[1]}")
        assert is_stored(server, ask(server))


def test_on_a_full_disk_nothing_is_called_complete(tiny_model, tmp_path):
    with serve(tiny_model("llama"), store=str(tmp_path / "store")) as server:
        server.says("Hi", server.model.eos_token_ids[0])
        kept, database = ask(server), server.service.store._database
        database.execute("PRAGMA max_page_count = 1")  # SQLite's own stand-in for a full disk
        assert "has filled its disk" in refusal(server.post(PATH, input="a", metadata=BULK), 507)
        *_, error, last = stream(server, input="a", metadata=BULK)
        assert (error["code"], last["type"]) == ("store_full", "response.failed")
        database.execute("PRAGMA max_page_count = 1000")
        assert is_stored(server, ask(server, after=kept, metadata=BULK))


def test_a_busy_file_holds_up_only_what_needs_it(tiny_model, tmp_path):
    with (
        serve(tiny_model("llama"), store=str(path := tmp_path / "store")) as server,
        contextlib.closing(sqlite3.connect(path)) as other,
        ThreadPoolExecutor() as pool,
    ):
        other.execute("BEGIN EXCLUSIVE")
        waiting = pool.submit(ask, server)
        eventually(lambda: server.puppet.num_steps > 0 and server.service.num_queued == 0)
        ask(server, store=False)
        assert server.get(f"{PATH}/absent").status_code == 404
        assert not waiting.done()
        other.rollback()
        assert is_stored(server, waiting.result())


def test_a_program_that_reads_the_file_holds_up_nothing(tiny_model, tmp_path):
    with (
        serve(tiny_model("llama"), store=str(path := tmp_path / "store")) as server,
        contextlib.closing(sqlite3.connect(path)) as reader,
    ):
        first = ask(server, "a secret")
        reader.execute("BEGIN")
        assert reader.execute("SELECT id FROM responses").fetchall() == [(first,)]
        assert is_stored(server, ask(server))
        assert server.request("DELETE", f"{PATH}/{first}").ok
        reader.rollback()
        ask(server)
        assert not any(b"a secret" in file.read_bytes() for file in tmp_path.iterdir())


@pytest.mark.parametrize("filler", ["the store", "another program", "another before the start"])
def test_a_response_is_deleted_on_a_full_disk(tiny_model, tmp_path, filler):
    def fill():
        with contextlib.suppress(OSError), (disk / "filler").open("ab", buffering=0) as file:
            while True:
                file.write(bytes(4096))

    def start():
        arguments = tiny_model("llama"), "--port", 0, "--store", tmp_path / "store"
        return stack.enter_context(started(*arguments, prefix=enter))[1] + PATH

    def store(text):
        body = {"input": "a", "max_output_tokens": 1, "user": text}
        return requests.post(url, json=body, timeout=PATIENCE)

    with small_disk(tmp_path, "2m") as (disk, enter), contextlib.ExitStack() as stack:
        url = start()
        id = checked(store("a secret" * 20_000))["id"]
        if filler != "the store":
            fill()
        if filler == "another before the start":
            stack.close()
            fill()
            url = start()
        replies = [store("x" * 99_000) for _ in range(25)]
        assert "has filled its disk" in refusal(replies[-1], 507)
        assert requests.delete(f"{url}/{id}", timeout=PATIENCE).ok
        assert requests.get(f"{url}/{id}", timeout=PATIENCE).status_code == 404
        assert not any(b"a secret" in file.read_bytes() for file in disk.iterdir())


def test_whatever_a_client_saw_outlasts_a_kill(tiny_model, tmp_path):
    path, seen, has_enough = tmp_path / "store", [], threading.Event()

    def keep_asking(url):
        with contextlib.suppress(requests.RequestException):
            for _ in range(200):
                body = {"input": "a", "max_output_tokens": 3, "metadata": BULK}
                seen.append(checked(requests.post(url + PATH, json=body, timeout=PATIENCE)))
                if len(seen) >= 20:
                    has_enough.set()

    with (
        started(tiny_model("llama"), "--port", 0, "--store", path) as (process, url, _),
        ThreadPoolExecutor() as pool,
    ):
        clients = [pool.submit(keep_asking, url) for _ in range(4)]
        assert has_enough.wait(PATIENCE)
        process.kill()
    assert [client.exception() for client in clients] == [None] * 4
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    with serve(tiny_model("llama"), store=str(path)) as server:
        assert [server.get(f"{PATH}/{response['id']}").json() for response in seen] == seen
        assert len(input_items(server, ask(server, after=seen[-1]["id"]))["data"]) == 3


def test_a_file_of_version_1_opens(tiny_model, tmp_path):
    run_sql(path := tmp_path / "store", VERSION_1.read_text())
    with serve(tiny_model("llama"), store=str(path)) as server:
        response = checked(server.get(PATH + "/resp_2"))
        assert (gist(response), response["seed"]) == ([("message", "Sunny 🐔", "completed")], 7)
        items = input_items(server, "resp_2", order="asc")["data"]
        assert [item["id"] for item in items] == [
            "mine",
            "rs_1",
            "fc_1",
            "ctc_1",
            "fco_1",
            "ctco_1",
        ]
        later = create(
            server,
            input=[{"id": "msg_2"}],
            previous_response_id="resp_2",
            max_output_tokens=1,
            return_token_ids=True,
        )
        prompt = server.model.tokenizer.decode(later["prompt_token_ids"])
        assert (text_of(items[0]) in prompt, prompt.count("Sunny 🐔")) == (True, 2)

        run_sql(path, "UPDATE items SET body = '{' WHERE id = 'rs_1'")
        assert "store of responses failed" in refusal(server.get(PATH + "/resp_1"), 500)


def test_a_new_file_has_the_schema_of_a_migrated_one(tmp_path):
    run_sql(tmp_path / "old", VERSION_1.read_text())
    (tmp_path / "new").touch(0o644)
    schemas = []
    for name in ("old", "new"):
        with contextlib.closing(open_database(str(tmp_path / name))) as database:
            schemas.append(database.execute("SELECT name, sql FROM sqlite_schema").fetchall())
    assert schemas[0] == schemas[1]
    assert stat.S_IMODE((tmp_path / "new").stat().st_mode) == 0o600


def overwrite_second_page(path):
    data = path.read_bytes()
    path.write_bytes(data[:4096] + b"\xff" * 4096 + data[8192:])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: run_sql(path, "PRAGMA user_version = 3"), "has version 3"),
        (
            lambda path: run_sql(path, "PRAGMA application_id = 0; PRAGMA journal_mode = WAL"),
            "not one",
        ),
        (lambda path: path.write_text("my notes"), "not one of Lockstep's"),
        (lambda path: run_sql(path, "DROP TABLE items"), "no such table: items"),
        (lambda path: os.truncate(path, 9000), "malformed"),
        (overwrite_second_page, "damaged|malformed"),
    ],
)
def test_a_newer_foreign_or_damaged_file_is_refused_untouched(tmp_path, spoil, cause):
    run_sql(path := tmp_path / "store", VERSION_1.read_text())
    spoil(path)

    def state():
        return (
            [*tmp_path.iterdir()],
            path.read_bytes(),
            path.stat().st_mtime_ns,
            path.stat().st_mode,
        )

    before = state()
    with pytest.raises(OptionError, match=f"cannot keep responses in {path} .*({cause})"):
        open_database(str(path))
    assert state() == before


def test_a_path_that_cannot_be_a_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in [("pipe", "not a regular"), (".", "not a regular"), ("a/b", "No such file")]:
        with pytest.raises(OptionError, match=cause):
            open_database(str(tmp_path / name))
