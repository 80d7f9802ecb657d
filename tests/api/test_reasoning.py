"""Reasoning in the Python API and in the terminal."""

import io

import pytest
from typer.testing import CliRunner

from lockstep import LLM, SamplingParams
from lockstep.cli import app
from lockstep.loading import starting
from lockstep.loading.starting import start_engine
from support.formats import HELLO, chat_in, save_tokenizer, says
from support.serving import Puppet


@pytest.fixture(params=["thinking", "harmony"])
def model(request, model_copy, monkeypatch):
    """Its every answer is "Hello", after reasoning."""
    name = request.param

    def start_puppet(backend, *others):
        puppet = Puppet(backend)
        puppet.script = chat_in(name).ids(says(name, text="Hello", reasoning="Hm."))
        puppet.script.append(chat_in(name).end_id)
        return start_engine(puppet, *others)

    monkeypatch.setattr(starting, "start_engine", start_puppet)
    return save_tokenizer(name, model_copy)


def test_a_chat_gives_reasoning_apart_from_the_text(model):
    params = SamplingParams(seed=1)
    with LLM(model) as llm:
        (answer,) = llm.chat(HELLO, params)
        pieces = list(llm.stream(HELLO, params))
        (raw,) = llm.generate(llm.tokenize_chat(HELLO), params)
    assert (answer.reasoning, answer.text, answer.finish_reason) == ("Hm.", "Hello", "stop")
    assert "".join(piece.reasoning for piece in pieces) == "Hm."
    assert "".join(piece.text for piece in pieces) == "Hello"
    assert (raw.token_ids, raw.reasoning, "Hm." in raw.text) == (answer.token_ids, "", True)


def test_a_grammar_applies_after_the_reasoning(model):
    with LLM(model) as llm:
        (answer,) = llm.chat(HELLO, SamplingParams(seed=1, regex="Hello"))
    assert (answer.reasoning, answer.text) == ("Hm.", "Hello")


@pytest.mark.parametrize("command", [["chat"], ["generate", "Hi", "--chat"]])
def test_a_command_prints_reasoning_on_standard_error(model, command, monkeypatch):
    pipe = io.BufferedReader(io.BytesIO(b"Hi\n"))  # a real one can be peeked at
    monkeypatch.setattr("typer.testing.make_input_stream", lambda *_: pipe)
    result = CliRunner().invoke(app, [command[0], str(model), *command[1:]])
    assert (result.exit_code, result.stdout, "Hm.\n" in result.stderr) == (0, "Hello\n", True)
