"""A server on a real socket in this process, whose steps a test may hold up or script."""

import contextlib
import copy
import functools
import json
import socket
import threading
import time

import requests
from prometheus_client.parser import text_string_to_metric_families

from lockstep.backends.scripted.script import Script
from lockstep.loading.scripted import load_script
from lockstep.loading.starting import load_weights, start_here
from lockstep.server.listener import url_of
from lockstep.server.starting import open_server, parse_options

PATIENCE = 60  # seconds after which a test gives up on something that should be at once


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def frames(response):
    """The data of each server-sent event; all but OpenAI's last is JSON."""
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, rest = response.content.decode().split("\n\n")
    assert rest == ""
    data = [event.removeprefix("data: ") for event in events if not event.startswith(":")]
    return [item if item == "[DONE]" else json.loads(item) for item in data]


class Puppet:
    """A real back end. With a `script` of ids, each answer says those and then goes on."""

    def __init__(self, backend):
        self._backend = backend
        self.costs, self.cache = backend.costs, backend.cache
        self.script = []
        self.failing_prompt = None
        self.num_steps = self.num_results = 0
        self._last_step = None  # None: no step waits

    def allow(self, num_steps):
        """Lets so many more steps run, or with None all."""
        self._last_step = None if num_steps is None else self.num_steps + num_steps

    def run(self, plan):
        eventually(lambda: self._last_step is None or self.num_steps < self._last_step)
        results, end = self._backend.run(plan), 0
        for segment in plan.segments:
            end += segment.num_results
            for back in range(segment.num_drafts + 1 if segment.sampling else 0):
                place, length = end - 1 - back, len(segment.tokens) - back
                if (index := length - segment.sampling.num_prompt_tokens) < len(self.script):
                    results[place] = results[place]._replace(token_id=self.script[index])
                if list(segment.tokens[:length][:-2]) == self.failing_prompt:  # its third token
                    results[place] = results[place]._replace(logprob=float("nan"))
        self.num_results += len(results)
        self.num_steps += 1
        return results


class Server:
    def __init__(self, service, puppet, listener, sock):
        self.service, self.puppet, self.listener = service, puppet, listener
        self.model, self.url, self._address = service.model, url_of(sock), sock.getsockname()
        self._headers = {}

    def as_caller(self, headers):
        other = copy.copy(self)
        other._headers = headers
        return other

    def request(self, method, path, body=None, **options):
        options.setdefault("headers", self._headers)
        return requests.request(method, self.url + path, json=body, timeout=PATIENCE, **options)

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def post(self, path, **body):
        return self.request("POST", path, body)

    def put(self, path, **body):
        return self.request("PUT", path, body)

    def open(self, method, path, body, receive_buffer=None, length=None):
        """Sends a request on a bare socket, and reads nothing. `length` is the one to announce."""
        data = json.dumps(body).encode()
        sock = socket.socket()
        sock.settimeout(PATIENCE)
        if receive_buffer:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        sock.connect(self._address)
        head = f"{method} {path} HTTP/1.1\r\nHost: x\r\nConnection: close\r\n"
        sock.sendall(f"{head}Content-Length: {length or len(data)}\r\n\r\n".encode() + data)
        return sock

    def ids(self, text):
        return self.model.tokenizer.encode(text, add_special_tokens=False)

    def says(self, *parts):
        """Scripts every answer, from texts and ids."""
        self.puppet.script = [
            id for part in parts for id in (self.ids(part) if isinstance(part, str) else [part])
        ]
        return self.puppet.script

    def metrics(self):
        return {
            (sample.name, *sample.labels.values()) if sample.labels else sample.name: sample.value
            for family in text_string_to_metric_families(self.get("/metrics").text)
            for sample in family.samples
        }

    def reset(self):
        """Also checks that the last test left no answer, place, page or memory behind."""
        self.puppet.script, self.puppet.failing_prompt = [], None
        self.puppet.allow(None)
        eventually(lambda: (self.service.num_queued, *self.service.engine.load[:3]) == (0,) * 4)
        eventually(lambda: self.service.budget.used == 0)


def serve(model, **options):
    """Takes engine options and server settings. Unless they say so, a step gives one token."""
    return _serve(functools.partial(load_weights, model), {"speculate": "off"} | options)


def serve_script(tokenizer_folder, turns, **options):
    """The same on the scripted back end. `turns` are lists of ids, which need no end id."""
    script = Script("the script", tokenizer_folder, [list(turn) for turn in turns])
    return _serve(functools.partial(load_script, script), options)


@contextlib.contextmanager
def _serve(load, options):
    puppet = None

    def load_puppet(engine_options):
        nonlocal puppet
        loaded = load(engine_options)
        puppet = Puppet(loaded.backend)
        return loaded._replace(backend=puppet)

    start = functools.partial(start_here, load_puppet)
    with open_server(start, *parse_options({"port": 0} | options, "served/name")) as ready:
        thread = threading.Thread(target=ready.run, daemon=True)
        thread.start()
        try:
            yield Server(ready.service, puppet, ready.listener, ready.sock)
        finally:
            puppet.allow(None)
            ready.listener.should_exit = True
            thread.join(PATIENCE)
