"""Each HTTP dialect's request, and a client that takes next to no time from the server's cores."""

import contextlib
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

from cases import AT_ONCE, Ask, Json


class Dialect(NamedTuple):
    name: str
    path: str
    features: str
    body: Callable[[Ask], Json]
    method: str = "POST"

    def streamed(self) -> "Dialect":
        name = f"{self.name}, streamed"
        return self._replace(name=name, body=lambda ask: self.body(ask) | {"stream": True})


def given(ask: Ask, names: str, **renamed: str) -> Json:
    """Returns those of the request's named options that are set."""
    spellings = {name: name for name in names.split()} | renamed
    return {key: x for key, name in spellings.items() if (x := getattr(ask, name)) is not None}


def _openai(ask: Ask) -> Json:
    body = given(ask, "max_tokens temperature n stop prompt_logprobs") | {"seed": 0}
    if ask.schema:
        form = {"name": "answer", "schema": ask.schema}
        body["response_format"] = {"type": "json_schema", "json_schema": form}
    return body


def _completions(ask: Ask) -> Json:
    return _openai(ask) | given(ask, "logprobs", prompt="text")


def _chat(ask: Ask) -> Json:
    body = _openai(ask) | given(ask, "messages", top_logprobs="logprobs")
    if ask.tools:
        tools = [{"type": "function", "function": tool} for tool in ask.tools]
        body |= {"tools": tools, "tool_choice": "required"}
    return body | {"logprobs": bool(ask.logprobs)}


def _responses(ask: Ask) -> Json:
    renamed = {"input": "messages", "max_output_tokens": "max_tokens", "top_logprobs": "logprobs"}
    body = given(ask, "temperature stop", **renamed)
    if ask.schema:
        body["text"] = {"format": {"type": "json_schema", "name": "answer", "schema": ask.schema}}
    if ask.tools:
        body |= {"tools": [{"type": "function", **x} for x in ask.tools], "tool_choice": "required"}
    return body


def _messages(ask: Ask) -> Json:
    body = given(ask, "messages max_tokens temperature", stop_sequences="stop")
    if ask.schema:
        body["output_config"] = {"format": {"type": "json_schema", "schema": ask.schema}}
    if ask.tools:
        tools = [
            {"name": x["name"], "description": x["description"], "input_schema": x["parameters"]}
            for x in ask.tools
        ]
        body |= {"tools": tools, "tool_choice": {"type": "any"}}
    return body


def _tgi(ask: Ask) -> Json:
    own = given(ask, "stop", max_new_tokens="max_tokens", top_n_tokens="logprobs", best_of="n")
    own |= {"details": True, "do_sample": bool(ask.n)}
    if ask.prompt_logprobs:
        own["decoder_input_details"] = True
    if ask.schema:
        own["grammar"] = {"type": "json", "value": ask.schema}
    return {"inputs": ask.text, "parameters": own}


def _megatron(ask: Ask) -> Json:
    body = given(ask, "", tokens_to_generate="max_tokens", beam_width="beams")
    body |= {} if ask.beams else {"top_k": 1, "logprobs": bool(ask.prompt_logprobs)}
    return body | {"prompts": [ask.text]}


_OPENAI = "schema logprobs prompt_logprobs n stop"
COMPLETIONS = Dialect("Completions", "/v1/completions", _OPENAI, _completions)
CHAT = Dialect("Chat", "/v1/chat/completions", f"{_OPENAI} history tools", _chat)
DIALECTS = [
    COMPLETIONS,
    COMPLETIONS.streamed(),
    CHAT,
    CHAT.streamed(),
    Dialect("Responses", "/v1/responses", "history schema tools logprobs stop", _responses),
    Dialect("Messages", "/v1/messages", "history schema tools stop", _messages),
    Dialect("TGI", "/generate", _OPENAI, _tgi),
    Dialect("Megatron", "/api", "prompt_logprobs beams", _megatron, "PUT"),
]


class Server:
    def __init__(self, banner: str) -> None:
        host, port = re.findall(r"listening +http://(.+):(\d+)", banner)[0]
        self.stream = "".join(re.findall(r"stream +(tcp://\S+)", banner))
        self._connections = [HTTPConnection(host, int(port)) for _ in range(AT_ONCE)]

    def prepare(self, dialect: Dialect, asks: list[Ask]) -> Callable[[], None]:
        """The call sends every request, and then reads the answers' bytes."""
        bodies = [json.dumps(dialect.body(ask)).encode() for ask in asks]
        connections = self._connections[: len(asks)]
        for connection in connections:  # the server may have closed one that was idle
            connection.close()
            connection.request("GET", "/health")
            connection.getresponse().read()

        def call() -> None:
            for connection, body in zip(connections, bodies, strict=True):
                connection.request(
                    dialect.method, dialect.path, body, {"content-type": "application/json"}
                )
            for connection in connections:
                response = connection.getresponse()
                data = response.read()
                assert response.status == 200, data
                assert b'data: {"error"' not in data, data

        return call


@contextlib.contextmanager
def serving(log: Path, *arguments: str) -> Iterator[Server]:
    """Runs Python with these arguments, and yields once the server has printed its address."""
    command = [sys.executable, *arguments, "--port", "0"]
    with log.open("w") as file, subprocess.Popen(command, stderr=file) as process:
        try:
            while "listening" not in (banner := log.read_text()):
                if process.poll() is not None:
                    sys.exit(f"the server did not start: {banner}")
                time.sleep(0.01)
            yield Server(banner)
        finally:
            process.terminate()
