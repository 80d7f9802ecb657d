"""What someone meets who brings vLLM's flags and fields."""

import re

import pytest
import typer.main
from typer.testing import CliRunner

from lockstep import OptionError
from lockstep.cli import app
from lockstep.cli.tgi_flags import apply_tgi_flags
from lockstep.cli.vllm_flags import ADVICE


def test_one_error_explains_every_flag_of_a_launch_line():
    line = "serve a/b --port 0 --max_model_len=4k -tp 2 --enforce-eager --uds s"
    line += " --speculative-config.method ngram --speculative-config.prompt_lookup_max 4"
    result = CliRunner().invoke(app, line.split(), env={"NO_COLOR": "1"})
    assert result.exit_code == 2
    assert re.findall(r"(-[\w-]+): (\w+ \S+)", result.output) == [
        ("--max-model-len", "give --max-context,"),
        ("-tp", "give --tp"),
        ("--enforce-eager", "leave it"),
        ("--uds", "Lockstep has"),
        ("--speculative-config", "give --speculate"),
    ]


def test_the_advice_names_our_flags_and_hides_none_of_them():
    options = typer.main.get_command(app).commands["serve"].params
    ours = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
    assert ours & ADVICE.keys() == set()
    assert set(re.findall(r"--[\w-]+", " ".join(ADVICE.values()))) <= ours


def test_vllms_key_in_the_environment_does_not_leave_the_server_open():
    def cause(**variables):
        result = CliRunner().invoke(app, ["serve"], env={"VLLM_API_KEY": "k"} | variables)
        return str(result.exception)

    assert "does not read VLLM_API_KEY" in cause(API_KEY=None)
    assert "name a model" in cause(API_KEY="k")


def test_only_an_fp8_kv_cache_is_refused():
    assert apply_tgi_flags({}, {"kv_cache_dtype": "auto"}) == {}
    with pytest.raises(OptionError, match="no fp8 KV cache; its 8-bit one is --kv-dtype q8"):
        apply_tgi_flags({}, {"kv_cache_dtype": "fp8"})


@pytest.mark.parametrize(
    ("path", "field", "value", "harmless"),
    [
        ("/v1/chat/completions", "include_reasoning", False, True),
        ("/v1/chat/completions", "thinking_token_budget", 10, None),
        ("/v1/chat/completions", "watermarking", True, False),
        ("/v1/completions", "repetition_detection", {"min_count": 2}, None),
        ("/v1/completions", "kv_transfer_params", {"do_remote_decode": True}, None),
    ],
)
def test_a_field_that_would_change_the_answer_is_not_ignored(server, path, field, value, harmless):
    body = {"prompt": "Hi", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    refused = server.post(path, **body, **{field: value})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, field)
    assert server.post(path, **body, **{field: harmless}).status_code == 200


def test_messages_to_tokenize_are_sent_on_to_the_route_that_takes_them(server):
    messages = [{"role": "user", "content": "Hi"}]
    error = server.post("/tokenize", messages=messages).json()["error"]
    (route,) = re.findall(r"/\w+", error["message"])
    assert server.post(route, messages=messages).json()["tokenize_response"]
