"""The ways in which a client behaves. Each raises Fault if the server does not."""

import http.client
import json
import random
import socket
import struct
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from questions import BAD_REQUESTS, ZEROMQ, Json, Question

from lockstep import SamplingParams
from lockstep.stream import Client as StreamClient

PATIENCE_SECONDS = 600
STAGES = ("head", "body", "queue", "first bytes", "answer")

_PAUSE_SECONDS = 1.5  # the longest that a client stays away, or stays before it leaves
_NO_PART_OF_AN_ANSWER = {"created", "created_at", "completed_at", "cached_tokens"}
_NO_PART_OF_AN_ANSWER |= {"input_tokens", "cache_read_input_tokens"}  # the cache divides these
_RANDOM_IDS = {"id", "item_id", "previous_response_id"}
_GROWING_TEXTS = {"text", "content", "delta", "arguments"}
_ARRAYS = ("tokens", "logprobs", "top_tokens", "top_logprobs")


class Fault(Exception):  # noqa: N818
    """Its arguments are the check that failed, and the details."""


class Client:
    """Keeps its HTTP connection alive between requests."""

    def __init__(self, port: int, endpoint: str, seed: int) -> None:
        self._address, self._endpoint = ("127.0.0.1", port), endpoint
        self._http = http.client.HTTPConnection(*self._address, timeout=PATIENCE_SECONDS)
        self.chance = random.Random(seed)

    def close(self) -> None:
        """The next request connects again."""
        self._http.close()

    def ask(self, question: Question, *, is_alone: bool = False, is_slow: bool = False) -> Any:
        """The answer, with its floats exact, and without what may differ between two requests."""
        data = self._encode(question, is_alone)
        if question.path == ZEROMQ:
            return self._ask_stream(json.loads(data), is_slow)
        text = self._call(question.method, question.path, data, is_slow=is_slow)
        answer = _read_answer(question, text)
        if question.kind != "responses":
            return answer
        stored = f"{question.path}/{(id := _response_id(text))}"
        again = json.dumps(json.loads(data) | {"previous_response_id": id}).encode()
        kept = _parse(self._call("GET", stored))
        continued = _read_answer(question, self._call("POST", question.path, again))
        if self.chance.random() < 0.5:
            self._call("DELETE", stored)
        return [answer, kept, continued]

    def leave(self, question: Question, stage: str) -> None:
        if question.path == ZEROMQ:
            return self._leave_stream(json.loads(self._encode(question)), stage)
        body = self._encode(question)
        head = f"{question.method} {question.path} HTTP/1.1\r\nHost: localhost\r\n"
        head += f"Content-Length: {len(body)}\r\n\r\n"
        ends = {"head": (0, len(head)), "body": (len(head), len(head) + len(body))}
        end = self.chance.randrange(*ends[stage]) if stage in ends else None
        with socket.create_connection(self._address, PATIENCE_SECONDS) as sock:
            sock.sendall((head.encode() + body)[:end])
            if stage in ("first bytes", "answer"):
                sock.recv(1)
            if stage != "first bytes":
                self._pause()
            if self.chance.random() < 0.5:  # with a reset
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        return None

    def ask_badly(self) -> None:
        if self.chance.random() < 0.9:
            method, path, data, status = self.chance.choice(BAD_REQUESTS)
            self._call(method, path, data, status=status)
            return
        with self._open_stream() as client:
            client.submit([10**9])
            codes = [chunk.code for frame in client.frames() for chunk in frame]
        if codes != ["validation"]:
            raise Fault("status", f"a bad submission ended with {codes}")

    def try_adapter(self, folder: Path) -> None:
        name = f"{self.chance.getrandbits(64):x}"
        for path, body in [
            ("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)}),
            ("/v1/completions", {"model": name, "prompt": "The tide"}),
            ("/v1/unload_lora_adapter", {"lora_name": name}),
        ]:
            self._call("POST", path, json.dumps(body).encode())

    def update_weights(self, folder: Path) -> None:
        body = json.dumps({"model_path": str(folder)}).encode()
        self._call("POST", "/update_weights_from_disk", body)
        self.close()

    def _encode(self, question: Question, is_alone: bool = False) -> bytes:
        fresh = f"{self.chance.getrandbits(64):x}"
        salt = fresh if is_alone or self.chance.random() < 0.3 else "shared"
        return question.as_sent(salt, nonce=fresh)

    def _pause(self) -> None:
        """Short pauses are as likely as long ones, so that they suit a model of any speed."""
        time.sleep(_PAUSE_SECONDS * 1000 ** -self.chance.random())

    def _call(
        self, method: str, path: str, data: bytes = b"", status: int = 200, is_slow: bool = False
    ) -> str:
        if is_slow:
            self._http.close()
            self._http.sock = _narrow_socket(self._address)
        self._http.request(method, path, data)
        response, start = self._http.getresponse(), b""
        for _ in range(4 if is_slow else 0):
            start += response.read(self.chance.randrange(1, 2000))
            self._pause()
        text = (start + response.read()).decode()
        if is_slow:
            self._http.close()
        if response.status != status:
            raise Fault("status", f"{method} {path} gave {response.status}: {text[:300]}")
        return text

    def _open_stream(self) -> StreamClient:
        return StreamClient(self._endpoint, timeout=PATIENCE_SECONDS)

    def _ask_stream(self, body: Json, is_slow: bool) -> Any:
        choices: defaultdict[str, Any] = defaultdict(bytes)
        with self._open_stream() as client:
            _submit(client, body)
            for _ in range(4 if is_slow else 0):
                self._pause()
            for chunk in (chunk for frame in client.frames() for chunk in frame):
                if chunk.error:
                    raise Fault("cut answer", f"the stream says {chunk.code}: {chunk.error}")
                parts = {name: getattr(chunk, name).tobytes() for name in _ARRAYS}
                parts["text"] = chunk.text.encode()
                if chunk.finish_reason:
                    parts["end"] = repr((chunk.finish_reason, chunk.score)).encode()
                for name, part in parts.items():
                    choices[f"{chunk.choice} {name}"] += part
        return dict(choices)

    def _leave_stream(self, body: Json, stage: str) -> None:
        with self._open_stream() as client:
            if stage == "head":
                return
            id = _submit(client, body)
            if stage in ("first bytes", "answer"):
                next(client.frames())
            if stage != "body":
                self._pause()
            if self.chance.random() < 0.5:
                client.cancel(id)
                list(client.frames())


def _submit(client: StreamClient, body: Json) -> int:
    return client.submit(**body | {"params": SamplingParams(**body["params"])})


def _narrow_socket(address: tuple[str, int]) -> socket.socket:
    """On loopback, the system would otherwise take any answer off the server's hands at once."""
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
    sock.settimeout(PATIENCE_SECONDS)
    sock.connect(address)
    return sock


def _response_id(text: str) -> str:
    first = json.loads(text if text.startswith("{") else _events(text)[0])
    return first.get("response", first)["id"]


def _events(text: str) -> list[str]:
    return [line[6:] for line in text.split("\n") if line.startswith("data: ")]


def _read_answer(question: Question, text: str) -> Any:
    if not (question.body.get("stream") or question.path == "/generate_stream"):
        return _parse(text)
    events = [x if x == "[DONE]" else _parse(x) for x in _events(text)]
    events = [x for x in events if x != {"type": "ping"}]
    errors = [x for x in events if x != "[DONE]" and (x.get("error") or x.get("type") == "error")]
    if errors or not events or not _is_last(events[-1]):
        raise Fault("cut answer", f"{question.path} ended with {str(errors or events[-1:])[:300]}")
    if question.path == "/generate_stream":
        return events
    # The other dialects put several tokens in one event when they come together.
    joined: defaultdict[str, Any] = defaultdict(lambda: None)
    for event in (x for x in events if x != "[DONE]"):
        piece = event["choices"][0] if "choices" in event else event
        piece.pop("sequence_number", None)
        key = repr([piece.get(x) for x in ("type", "index", "output_index", "content_index")])
        joined[key] = _join(joined[key], piece)
    return dict(joined)


def _join(start: Any, piece: Any, key: str = "") -> Any:
    if start is None or piece is None:
        return piece if start is None else start
    if key == "tool_calls":  # a piece goes on with the call that has its index
        calls = {call["index"]: call for call in start}
        for call in piece:
            calls[call["index"]] = _join(calls.get(call["index"]), call)
        return list(calls.values())
    if isinstance(start, dict):
        return {x: _join(start.get(x), piece.get(x), x) for x in start | piece}
    return start + piece if isinstance(start, list) or key in _GROWING_TEXTS else piece


def _is_last(event: Any) -> bool:
    ends = ("response.completed", "response.incomplete", "message_stop")
    return event == "[DONE]" or event.get("type") in ends or event.get("generated_text") is not None


def _parse(text: str) -> Any:
    """Floats stay as their digits, so that even the sign of a zero counts."""
    return json.loads(text, parse_float=str, object_hook=_without_accidents)


def _without_accidents(values: Json) -> Json:
    """A token's id and a tool call's are part of the answer."""
    return {
        key: x
        for key, x in values.items()
        if key not in _NO_PART_OF_AN_ANSWER
        and not (key in _RANDOM_IDS and isinstance(x, str) and not x.startswith("call_"))
    }
