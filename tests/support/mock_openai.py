"""An OpenAI-style server on loopback, with whichever gaps and faults a test gives it."""

import contextlib
import json
import random
import re
import threading
import time
import zlib
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from lockstep.tools.verify.answers import count_common


class Circumstances(NamedTuple):
    body: dict
    num_earlier: int  # requests with this prompt and seed
    num_cached: int
    num_running: int
    is_prompt: bool  # the token is scored, not decoded


@dataclass
class Mock:
    """A token is a word. Its logprob is a hash of the text up to it."""

    base: str = "/v1"
    routes: tuple = ("/models", "/completions", "/chat/completions")
    refused: tuple = ()  # fields that get a 400
    ignored: tuple = ()
    has_llama_shape: bool = False
    tells_of_cache: bool = True
    streams_logprobs: bool = True
    key: str | None = None
    model: str = "mock"
    shifts: object = lambda circumstances: False  # the logprobs of a token
    swaps: object = lambda circumstances: False  # the third token of an answer
    swapped_in: str = " other"
    intercepts: object = lambda body: None  # may give a status, a content type and a body
    bodies: list = field(default_factory=list)
    num_running: int = 0
    _cached: dict = field(default_factory=dict)

    def answer(self, body, prompt):
        """Yields (token, logprob), and first how many tokens were cached."""
        words, seed = re.findall(r" ?\S+", prompt), body.get("seed", random.random())
        salt = body.get("cache_salt")
        num_cached = count_common(self._cached.get(salt, []), words)
        self._cached[salt] = words
        num_earlier = sum(
            (x.get("prompt"), x.get("seed")) == (body.get("prompt"), body.get("seed"))
            for x in self.bodies[:-1]
        )
        yield num_cached
        text = ""
        for index in range(len(words) + body["max_tokens"]):
            is_prompt = index < len(words)
            now = Circumstances(body, num_earlier, num_cached, self.num_running, is_prompt)
            noise = seed if body["temperature"] else ""
            word = words[index] if is_prompt else f" w{_hash(text, noise) % 999}"
            if index == len(words) + 2 and self.swaps(now):
                word = self.swapped_in
            text += word
            logprob = -(_hash(text) % 1000) / 256 - self.shifts(now) / 4
            if body.get("echo") or not is_prompt:
                yield word, logprob if index else None

    def choice(self, body, index, scores):
        text, logprobs = "".join(word for word, _ in scores), None
        if body.get("logprobs") and ("messages" in body or self.has_llama_shape):
            entries = [{"token": word, "logprob": logprob} for word, logprob in scores]
            logprobs = {"content": [entry | {"top_logprobs": [entry]} for entry in entries]}
        elif body.get("logprobs"):
            logprobs = {
                "tokens": [word for word, _ in scores],
                "token_logprobs": [logprob for _, logprob in scores],
                "top_logprobs": [None if x is None else {word: x} for word, x in scores],
            }
        place = "delta" if body.get("stream") else "message"
        content = {place: {"content": text}} if "messages" in body else {"text": text}
        return {"index": index, "logprobs": logprobs, **content}


def _hash(*values):
    return zlib.crc32(ascii(values).encode())


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        if self._admits():
            self._send(200, {"data": [{"id": self.server.mock.model}, {"id": "second"}]})

    def do_POST(self):
        mock = self.server.mock
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self._admits():
            return
        if canned := mock.intercepts(body):
            self._send(*canned)
        elif refused := [name for name in mock.refused if name in body]:
            self._send(400, {"error": {"message": f"unknown field {refused[0]}"}})
        else:
            mock.bodies.append(body := {k: v for k, v in body.items() if k not in mock.ignored})
            prompt = body["messages"][0]["content"] if "messages" in body else body["prompt"]
            prompts = [prompt] if isinstance(prompt, str) else prompt
            answers = [mock.answer(body, text) for text in prompts]
            num_cached = sum(map(next, answers))
            if body.get("stream"):
                self._stream(body, answers[0])
                return
            choices = [mock.choice(body, index, list(x)) for index, x in enumerate(answers)]
            details = {"cached_tokens": num_cached} if mock.tells_of_cache else None
            self._send(200, {"choices": choices, "usage": {"prompt_tokens_details": details}})

    def _stream(self, body, scores):
        mock = self.server.mock
        self._send(200, ": a comment\r\n\r\n", "text/event-stream")
        body = body if mock.streams_logprobs else body | {"logprobs": None}
        mock.num_running += 1
        for index, score in enumerate(scores):
            chunk = json.dumps({"choices": [mock.choice(body, 0, [score])]}, ensure_ascii=False)
            self.wfile.write(f"data: {chunk}\r\n\r\n".encode(errors="backslashreplace"))
            time.sleep(0.001 * (index % 2))  # lets the other streams have a turn
        mock.num_running -= 1
        self.wfile.write(b"data: [DONE]\r\n\r\n")

    def _admits(self):
        mock = self.server.mock
        if mock.key and self.headers["Authorization"] != f"Bearer {mock.key}":
            self._send(401, {"error": f"wrong key: {self.headers['Authorization']}"})
        elif self.path not in [mock.base + route for route in mock.routes]:
            self._send(404, {"error": "not found"})
        else:
            return True
        return False

    def _send(self, status, body, content_type="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextlib.contextmanager
def serving(mock):
    """Yields the URL, with no path."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.mock = mock
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
