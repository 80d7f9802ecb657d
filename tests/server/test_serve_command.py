"""`lockstep serve`, run as a user runs it."""

import signal
import socket
import subprocess

import pytest
import requests

from lockstep import OptionError
from lockstep.cli.server_flags import LIMIT_FLAGS, SERVER_FLAGS
from lockstep.cli.tgi_flags import apply_tgi_flags
from lockstep.server.settings import ServerSettings
from support.command import COMMAND, started
from support.serving import PATIENCE, frames


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_it_starts_on_loopback_says_what_it_serves_and_drains_on_a_signal(tiny_model, llm, number):
    model = tiny_model("llama")
    arguments = [model, "--port", 0, "--expect-fingerprint", llm.fingerprint, "--isa", "scalar"]
    with started(*arguments, HOSTNAME="0.0.0.0") as (process, url, banner):
        assert url.startswith("http://127.0.0.1:")
        for fact in (str(model), "scalar", "of weights", "of KV cache", llm.fingerprint):
            assert fact in banner
        body = {"prompt": "a secret", "max_tokens": 300, "ignore_eos": True, "stream": True}
        response = requests.post(url + "/v1/completions", json=body, stream=True, timeout=PATIENCE)
        process.send_signal(number)
        *pieces, done = frames(response)
        assert (len(pieces), done, process.wait(PATIENCE)) == (300, "[DONE]", 0)
        (line,) = process.stderr.read().splitlines()
    assert ("POST /v1/completions 200" in line, "secret" in line) == (True, False)


def test_a_tgi_launch_line_and_its_environment_work(tiny_model):
    flags = "--num-shard 1 --max-total-tokens 200 --max-input-length 150 --max-best-of 2 -p 0"
    flags += " --hostname localhost --max-batch-prefill-tokens 131072 --dtype float16 --json-output"
    variables = {"MODEL_ID": tiny_model("llama"), "MAX_CONCURRENT_REQUESTS": 7, "API_KEY": "k"}
    with started(*flags.split(), **variables, MAX_BEST_OF=9, PORT="") as (_, url, banner):
        key = {"Authorization": "Bearer k"}
        info = requests.get(url + "/info", headers=key, timeout=PATIENCE).json()
        assert requests.get(url + "/info", timeout=PATIENCE).status_code == 401
    names = ["total_tokens", "input_tokens", "best_of", "concurrent_requests"]
    assert [info[f"max_{name}"] for name in names] == [200, 150, 2, 7]
    assert "have no effect: --dtype, --json-output" in banner
    assert "taking API_KEY, MODEL_ID, MAX_CONCURRENT_REQUESTS from the environment" in banner


def test_lockstep_flags_win_over_tgis_variables(monkeypatch):
    for name, value in [("PORT", "80"), ("MAX_TOTAL_TOKENS", "9"), ("PREFIX_CACHING", "0")]:
        monkeypatch.setenv(name, value)
    options = apply_tgi_flags({"port": 1, "max_context": 2}, {})
    assert options == {"port": 1, "max_context": 2, "prefix_cache": False}


@pytest.mark.parametrize(("given", "meant"), [("3", "ngram"), ("0", "off"), ("a/b", "a/b")])
def test_a_number_of_tokens_to_speculate_means_prompt_lookup(given, meant):
    assert apply_tgi_flags({"speculate": given}, {}) == {"speculate": meant}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "name a model"),
        ("MODEL --expect-fingerprint fp_other", "no settings give the fingerprint 'fp_other'"),
        ("MODEL --port BUSY", "Address already in use"),
        ("MODEL --api-key=", "api_key must be"),
        ("MODEL --max-queue 0", "max_queue must be an integer from 1"),
        ("MODEL --max-input-tokens 701", "the context is 700"),
        ("MODEL --max-n 1 --max-best-of 1", "--max-best-of is the same as --max-n"),
        ("MODEL --max-total-tokens 701", "(max_context is TGI's --max-total-tokens)"),
        ("MODEL --num-shard 65", "(tp is TGI's --num-shard)"),
        ("MODEL --lora-adapters a", "no adapters"),
    ],
)
def test_a_bad_start_is_one_line(tiny_model, arguments, cause):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        words = {"MODEL": str(tiny_model("llama")), "BUSY": str(busy.getsockname()[1])}
        command = [*COMMAND, "--port", "0", *(words.get(word, word) for word in arguments.split())]
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=PATIENCE, check=False
        )
    status = 4 if "fingerprint" in arguments else 1
    assert (done.returncode, done.stderr.count("\n"), cause in done.stderr) == (status, 1, True)


def test_an_empty_key_in_the_environment_does_not_leave_the_server_open(monkeypatch):
    monkeypatch.setenv("API_KEY", "")
    with pytest.raises(OptionError, match="API_KEY is empty"):
        apply_tgi_flags({}, {})


def test_every_setting_has_a_flag():
    settings = ServerSettings.__annotations__.keys() - {"served_model_aliases"}  # a repeated name
    assert SERVER_FLAGS.keys() | LIMIT_FLAGS.keys() == settings
