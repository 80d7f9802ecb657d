"""`lockstep verify URL`, on Lockstep's server and on mocks with gaps and faults."""

import json
import math
import socket

import pytest
from typer.testing import CliRunner

from lockstep.cli import app
from lockstep.tools.verify.answers import Answer, Token, compare
from lockstep.tools.verify.server import connection
from lockstep.tools.verify.server.verification import count_overlapping
from support.mock_openai import Mock, serving

AXES = ["repeat", "seed", "streaming", "load", "prompt list", "cache hits", "scoring"]
SAME = dict.fromkeys(AXES, "same")
LACKING, IDLE = "not applicable", "not exercised"


@pytest.fixture(autouse=True)
def no_key_and_no_pauses(monkeypatch):
    monkeypatch.delenv("API_KEY", raising=False)
    monkeypatch.setattr(connection, "_PAUSES_SECONDS", (0, 0))


def verify(*arguments):
    return CliRunner().invoke(app, ["verify", *arguments])


def verify_mock(mock, *flags, path=""):
    with serving(mock) as url:
        return verify(url + path, *flags)


def verdicts(result):
    return {row["axis"]: row["verdict"] for row in json.loads(result.stdout)["axes"]}


def test_locksteps_server_exercises_and_passes_every_axis(server):
    result = verify(server.url, "--json")
    assert (result.exit_code, verdicts(result)) == (0, SAME)
    assert json.loads(result.stdout)["fingerprint"] == server.model.fingerprint


@pytest.mark.parametrize(
    ("settings", "reduced"),
    [
        ({"base": ""}, {}),
        ({"has_llama_shape": True, "ignored": ["echo"]}, {"scoring": LACKING}),
        (
            {"routes": ["/models", "/chat/completions"]},
            {"prompt list": LACKING, "scoring": LACKING},
        ),
        ({"refused": ["logprobs", "seed"]}, {"seed": LACKING, "scoring": LACKING}),
        (
            {"refused": ["stream", "cache_salt", "cache_prompt"]},
            {"streaming": LACKING, "load": IDLE},
        ),
        (
            {"ignored": ["logprobs"], "tells_of_cache": False},
            {"scoring": LACKING, "cache hits": IDLE},
        ),
    ],
)
def test_a_server_with_gaps_gets_a_reduced_check_that_says_so(settings, reduced):
    result = verify_mock(Mock(**settings), "--json")
    assert (result.exit_code, verdicts(result)) == (0, SAME | reduced)
    has_logprobs = "logprobs" not in [*settings.get("refused", []), *settings.get("ignored", [])]
    assert json.loads(result.stdout)["compared"].startswith("tokens") == has_logprobs


def is_second(now):
    return now.num_earlier == 1 and now.num_cached == 0


FAULTS = {
    "repeat": lambda now: is_second(now) and not now.body["temperature"],
    "seed": lambda now: is_second(now) and now.body["temperature"],
    "streaming": lambda now: now.body.get("stream", False),
    "load": lambda now: now.num_running > 1,
    "prompt list": lambda now: isinstance(now.body["prompt"], list),
    "cache hits": lambda now: now.num_cached > 0,
    "scoring": lambda now: now.is_prompt,
}


@pytest.mark.parametrize("axis", AXES)
def test_an_axis_catches_a_fault_of_its_kind_and_the_others_do_not(axis):
    result = verify_mock(Mock(shifts=FAULTS[axis]), "--json")
    assert (result.exit_code, verdicts(result)) == (3, SAME | {axis: "different"})
    found = json.loads(result.stdout)["axes"][AXES.index(axis)]["comparison"]
    assert (found["largest_logprob_difference"], found["num_parted"]) == (0.25, 0)


@pytest.mark.parametrize(
    ("settings", "place"),
    [({"has_llama_shape": True}, "token 2"), ({"ignored": ["logprobs"]}, "character 11")],
)
def test_it_shows_where_the_text_parts(settings, place):
    def swaps(now):
        return FAULTS["repeat"](now) and now.body["prompt"].startswith("The keeper")

    result = verify_mock(Mock(swaps=swaps, **settings))
    assert "1 of 4 differ, 1 (25%) in their text" in result.stdout
    assert (
        f"text parts at {place} after 'The keeper of the lock at Marlow' (greedy)" in result.stdout
    )
    assert (result.exit_code, "other" in result.stdout.partition(" became ")[2][:8]) == (3, True)


def test_rows_say_so_if_streams_have_none_of_the_logprobs_that_the_heading_promises():
    rows = json.loads(verify_mock(Mock(streams_logprobs=False), "--json").stdout)["axes"]
    assert [x["axis"] for x in rows if "text alone" in x["evidence"]] == ["streaming", "load"]


def test_a_seed_that_is_ignored_is_blamed_on_no_other_axis():
    result = verify_mock(Mock(ignored=["seed"]), "--json")
    assert (result.exit_code, verdicts(result)) == (3, SAME | {"seed": "different"})


def test_a_server_that_says_nothing_has_not_passed():
    result = verify_mock(Mock(intercepts=lambda _: (200, {"choices": [{"text": ""}]})), "--json")
    assert (result.exit_code, "same" in verdicts(result).values()) == (5, False)


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_servers_text_stays_text(flags):
    text = " [bold]\x1b]0;title\x07\x9b2J\u202e\u2028\ud800\r\nrepeat  same"

    def intercepts(body):
        return (400, ascii(text) + "\x1b[2J\x9b") if body.get("echo") else None

    mock = Mock(model=text, swaps=FAULTS["streaming"], swapped_in=text, intercepts=intercepts)
    output = verify_mock(mock, *flags).output
    assert output.replace("\n", "").isprintable()
    assert output.count("[bold]") >= 3
    assert "\nrepeat  same" not in output


def test_the_key_comes_from_the_flag_or_the_environment_and_is_never_shown(monkeypatch):
    mock = Mock(key="secret", refused=["stream", "seed"])
    wrong = verify_mock(mock, "--api-key", "hunter2")
    assert (wrong.exit_code, "401" in wrong.stderr, "hunter2" in wrong.output) == (1, True, False)
    monkeypatch.setenv("API_KEY", "secret")
    assert verify_mock(mock, path="/v1/chat/completions/").exit_code == 0
    assert {body["model"] for body in mock.bodies} == {"mock"}
    broken = verify_mock(mock, "--api-key", "hunter2\nX: y")
    assert (broken.exit_code, "hunter2" in broken.output) == (1, False)


def test_a_server_that_lists_no_model_needs_one_named():
    mock = Mock(routes=["/completions"], refused=["stream", "seed"])
    result = verify_mock(mock)
    assert (result.exit_code, "name one with --model" in result.stderr) == (1, True)
    assert verify_mock(mock, "--model", "mine", path="/v1").exit_code == 0
    assert {body["model"] for body in mock.bodies} == {"mine"}


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ((200, "<html>"), "this is not OpenAI's JSON"),
        ((200, {"choices": [{"text": 5}]}), "$.choices[0].text"),
        ((200, "[" * 100_000), "this is not OpenAI's JSON"),
        ((200, {"error": "out of memory"}), "out of memory"),
        ((200, {"choices": []}), "0 choices came in place of 1"),
        ((200, " " * (9 << 20)), "more than 8 MiB"),
        ((307, ""), "it redirects to /elsewhere"),
        ((503, "loading\x1b[2J"), "answered 503: loading\\x1b[2J"),
    ],
    ids=range(8),
)
def test_a_bad_response_is_one_line_and_status_1(response, message):
    result = verify_mock(Mock(intercepts=lambda _: response))
    assert (result.exit_code, result.stderr.count("\n"), message in result.stderr) == (1, 1, True)


def test_a_busy_server_is_asked_again_and_a_broken_stream_is_no_difference():
    refusals = [(429, "slow down")] * 2
    cut_off = 200, 'data: {"choices": [{"text": " w1"}]}\n\n', "text/event-stream"

    def intercepts(body):
        return refusals.pop() if refusals else cut_off if body.get("stream") else None

    result = verify_mock(Mock(intercepts=intercepts), "--json")
    assert (result.exit_code, verdicts(result)) == (5, SAME | {"streaming": "failed", "load": IDLE})


def test_a_port_where_nothing_listens_and_urls_that_are_none():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        result = verify(f"http://user:hunter2@{address}")
        assert (result.exit_code, f"no answer from http://{address}/" in result.stderr) == (1, True)
        assert verify(address).exit_code == verify(f"http://{address}", "--tp", "2").exit_code == 2
    assert "names no host" in verify("http://").stderr


def test_streams_that_only_follow_each_other_do_not_overlap():
    assert count_overlapping([[1, 2, 3, 5], [4, 6, 7, 8], []]) == 0  # one late chunk
    assert count_overlapping([[1, 3, 5], [2, 4, 6], [7, 8, 9]]) == 2


def answer(*scores):
    tokens = [Token(text, None, logprob, tuple(rest)) for text, logprob, *rest in scores]
    return Answer("p", None, "".join(token.text for token in tokens), tokens)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (answer(("a", 0.0)), answer(("a", -0.0)), (1, 0, 0.0)),
        (answer(("a", math.nan)), answer(("a", math.nan)), (0, 0, None)),
        (answer(("a", -1.0, ("b", -2.0))), answer(("a", -1.0, ("b", -2.5))), (1, 0, 0.5)),
        (answer(("a", -1.0)), answer(("a", -1.0), ("", -1.0)), (1, 1, 0.0)),
        # Only the alternatives at the parting are still about the same text.
        (
            answer(("a", -1.0, ("b", -2.0)), ("c", -1.0)),
            answer(("b", -1.75, ("b", -1.75)), ("c", -9.0)),
            (1, 1, 0.25),
        ),
    ],
)
def test_comparing(first, second, expected):
    found = compare([(first, second)])
    assert (found.num_differing, found.num_parted, found.largest_logprob_difference) == expected
