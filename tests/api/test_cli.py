"""The commands, run as a user runs them."""

import dataclasses
import io
import json
import os
import pty
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from lockstep import LLM, OptionError, SamplingParams, _native
from lockstep.base.options import EngineArguments, EngineOptions
from lockstep.cli import app
from lockstep.cli.options import ENGINE_FLAGS
from support import oracle

COMMAND = [sys.executable, "-m", "lockstep"]
SEEDED = ["--seed", "3", "--max-tokens", "12"]
PARAMS = SamplingParams(seed=3, max_tokens=12)


def lockstep(*arguments, stdin=""):
    command = [*COMMAND, *map(str, arguments)]
    data = stdin.encode() if isinstance(stdin, str) else stdin
    done = subprocess.run(command, input=data, capture_output=True, check=False)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


@pytest.fixture
def model(tiny_model):
    return tiny_model("llama")


def test_the_help_cuts_nothing_short():
    for command in ([], ["models"]):
        assert "...\n" not in lockstep(*command, "--help")[1].partition("Commands:")[2]
    shown = lockstep("serve", "--help")[1].split()
    assert {"--expect-fingerprint", "--no-prefix-cache", "--no-generation-config"} <= set(shown)


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("typer", "interrupt()"),
        ("numpy", "try: interrupt()\nexcept BaseException as x: raise ImportError from x"),
    ],
)
def test_ctrl_c_during_an_import_prints_nothing(tmp_path, monkeypatch, module, source):
    opening = "from _thread import interrupt_main as interrupt\n"
    (tmp_path / f"{module}.py").write_text(opening + source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert lockstep("generate", "model", "prompt") == (130, "", "")


def test_a_real_model_answers_by_its_hub_id():
    question = "What is the capital of France?"
    status, text, facts = lockstep(
        "generate", oracle.SMOLLM, question, "--chat", "--temperature", 0
    )
    assert (status, "Paris" in text, "tokens/s" in facts) == (0, True, True)


def test_generate_prints_the_answer_alone_on_standard_output(llm, model):
    status, text, facts = lockstep("generate", model, "-", *SEEDED, stdin="\ufeffé x")
    assert (status, text) == (0, llm.generate("é x", PARAMS)[0].text + "\n")
    assert "seed 3, ended by the length limit" in facts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_standard_input_is_read_like_any_text_file(llm, model, encoding):
    saved = "é x\r\ny\r\n".encode(encoding)
    for prompt, whole in [("-", "é x\ny\n"), ("Sum up:", "Sum up:\n\né x\ny\n")]:
        text = lockstep("generate", model, prompt, "--json", *SEEDED, stdin=saved)[1]
        assert json.loads(text)["prompt_token_ids"] == llm.tokenize(whole)
    chats = [lockstep("chat", model, *SEEDED, stdin=x)[:2] for x in (saved, "é x\ny\n")]
    assert chats[0] == chats[1]


def test_generate_waits_for_a_pipeline_but_not_for_a_pipe_that_is_left_open(llm, model):
    def prompt_ids(script):
        command = [
            "bash",
            "-c",
            script,
            "bash",
            *COMMAND,
            "generate",
            model,
            "Hi",
            "--json",
            *SEEDED,
        ]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            return json.loads(process.stdout.read())["prompt_token_ids"]

    with ThreadPoolExecutor() as pool:
        scripts = ['"$@"', '"$@" 0>/dev/null', '(sleep 4; printf late) | "$@"']
        texts = [llm.detokenize(ids) for ids in pool.map(prompt_ids, scripts)]
    assert texts == ["Hi", "Hi", "Hi\n\nlate"]


@pytest.mark.parametrize("keys", [b"one\rtwo\rthree\r", b"\x1b[200~one\r\ntwo\r\nthree\x1b[201~\r"])
def test_lines_that_are_pasted_into_a_chat_are_one_turn(llm, model, keys):
    def read_until(text):
        screen = b""
        while text not in screen:
            screen += os.read(ours, 4096)

    ours, theirs = pty.openpty()
    command, environment = [*COMMAND, "chat", model, *SEEDED], os.environ | {"TERM": "xterm"}
    streams = {"stdin": theirs, "stderr": theirs, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, **streams) as process:
        os.close(theirs)
        read_until(b">")
        os.write(ours, keys)
        read_until(b"seed 3")
        os.write(ours, b"/exit\r")
        text = process.stdout.read().decode()
    os.close(ours)
    (answer,) = llm.chat([{"role": "user", "content": "one\ntwo\nthree"}], PARAMS)
    assert (process.returncode, text) == (0, answer.text + "\n")


def test_json_keeps_every_bit_and_flags_reach_the_sampler(llm, model):
    flags = "--json --n 2 --logprobs 2 --prompt-logprobs 1 --top-k 9 --logit-bias 7=3 --ignore-eos"
    _, text, _ = lockstep("generate", model, "Hi", "--system", "S", *SEEDED, *flags.split())
    params = dataclasses.replace(
        PARAMS, n=2, logprobs=2, prompt_logprobs=1, top_k=9, logit_bias={7: 3}, ignore_eos=True
    )
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "Hi"}]
    lines = [json.loads(line) for line in text.splitlines()]
    for line, answer in zip(lines, llm.chat(messages, params), strict=True):
        assert (line["token_ids"], line["logprobs"]) == (answer.token_ids, answer.logprobs)
        assert line["prompt_scores"]["logprobs"] == answer.prompt_scores.logprobs
        assert line["fingerprint"] == llm.fingerprint


def test_chat_remembers_clears_and_survives_a_bad_turn(llm, model):
    typed = "one\r\n\n" + "long " * 900 + "\ntwo\n/help\n/clear\none\n/exit\nunread\n"
    status, text, notes = lockstep("chat", model, *SEEDED, stdin=typed)
    messages = [{"role": "user", "content": "one"}]
    first = llm.chat(messages, PARAMS)[0].text
    messages += [{"role": "assistant", "content": first}, {"role": "user", "content": "two"}]
    second = llm.chat(messages, PARAMS)[0].text
    assert (status, text) == (5, f"{first}\n{second}\n{first}\n")
    assert notes.count("error: the prompt has") == 1


def test_a_long_chat_drops_its_oldest_turns_and_says_so(llm, model, monkeypatch, capsys):
    lines = [f"{index} " + "the tide " * 5 for index in range(8)]
    pipe = io.BufferedReader(io.BytesIO("\n".join(lines).encode()))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(pipe))
    asked, stream = [], LLM.stream
    monkeypatch.setattr(LLM, "stream", lambda *x: asked.append(x[1]) or stream(*x))
    flags = [*SEEDED, "--system", "Be brief.", "--max-context", "250"]
    assert app(["chat", str(model), *flags], standalone_mode=False) == 0
    counts = re.findall(r"oldest (\d*) ?turns? \w+ dropped, to fit 250", capsys.readouterr().err)
    system, *kept = asked[-1]
    assert 0 < (num_dropped := sum(int(x or 1) for x in counts)) < 7
    assert (system["content"], [x["content"] for x in kept[::2]]) == (
        "Be brief.",
        lines[num_dropped:],
    )


def test_a_terminal_gets_a_progress_bar_and_no_escapes_from_the_model(llm, model):
    (escape,) = llm.tokenize("\x1b")
    ours, theirs = pty.openpty()
    command = [*COMMAND, "generate", model, "x", *SEEDED, "--logit-bias", f"{escape}=100"]
    with subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ):
        os.close(theirs)
        screen = b""
        while b"seed 3" not in screen:
            screen += os.read(ours, 4096)
    os.close(ours)
    assert b"Loading weights" in screen
    assert rb"\x1b" * 12 in screen


def test_bench_reports_each_work_beside_the_limits(model):
    arguments = ["bench", model, "--repeats", 1, "--prompt-tokens", 32, "--decode-tokens", 4]
    report = json.loads(lockstep(*arguments, "--json", "--quantize", "q8")[1])
    assert report["isa"] == _native.available_isas()[-1]
    for work in ("prefill", "decode", "batched_decode"):
        assert list(report[work]) == [
            "tokens_per_second",
            "share_of_bandwidth",
            "share_of_multiply_rate",
        ]
        assert all(value > 0 for value in report[work].values()) or report["isa"] == "scalar"
    assert "decode, 16 at once" in lockstep(*arguments, "--isa", "scalar")[1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "./no/model", "x"], "there is no folder"),
        (["generate", "MODEL", ""], "the prompt is empty"),
        (["generate", "MODEL", "x", "--top-p", "2"], "top_p must be"),
        (["generate", "MODEL", "x", "--logit-bias", "seven"], "must look like 42=-1.5"),
        (["generate", "MODEL", "x", "--logprobs", "2"], "need --json"),
        (["generate", "MODEL", "x", "--date", "2024-01-01"], "need --chat"),
        (["chat", "MODEL", "--chat-template", "./no/file"], "cannot read no/file"),
        (["bench", "MODEL", "--prompt-tokens", "9999"], "the context is 700"),
    ],
)
def test_an_error_is_one_line(model, arguments, cause):
    status, text, message = lockstep(*(model if a == "MODEL" else a for a in arguments))
    assert (status, text, message.count("\n")) == (1, "", 1)
    assert message.startswith("error: ")
    assert cause in message


@pytest.mark.parametrize(
    ("redirection", "cause"),
    [("x >/dev/full", "No space left"), ("x >&-", "output is closed"), ("- <&-", "is empty")],
)
def test_a_broken_standard_stream_is_one_line_too(model, redirection, cause):
    command = ["sh", "-c", f'"$@" {redirection}', "sh", *COMMAND, "generate", *SEEDED, model]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert cause in done.stderr


def test_commands_and_python_take_the_same_engine_options():
    names = [field.name for field in dataclasses.fields(EngineOptions) if field.compare]
    assert list(ENGINE_FLAGS) == list(EngineArguments.__annotations__)
    assert names == list(ENGINE_FLAGS)
    with pytest.raises(OptionError, match="num_threads"):
        EngineOptions.parse({"num_threads": 2})
