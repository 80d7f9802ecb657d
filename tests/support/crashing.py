"""Clients that keep asking a real server for every kind of answer, while its processes die."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families

from support import tiny
from support.serving import PATIENCE, eventually, frames

_LONG = {"max_tokens": 120, "logprobs": 2, "stream": True, "seed": 5}
_FREE = _LONG | {"ignore_eos": True}
_WORDS = {"type": "regex", "value": "([a-z]{2,5} ){60}"}
# Each is a method, a path and a body.
QUESTIONS = {
    "sampled": (
        "POST",
        "/v1/completions",
        _FREE | {"prompt": "The ferry", "n": 2, "frequency_penalty": 0.5, "echo": True},
    ),
    # With two tokens to choose from, prompt lookup is often right.
    "speculative": (
        "POST",
        "/v1/completions",
        _FREE | {"prompt": tiny.PROSE[:200], "logit_bias": {"70": 100, "71": 96}},
    ),
    "constrained": (
        "POST",
        "/generate_stream",
        {
            "inputs": "Words:",
            "parameters": {"do_sample": True, "seed": 3, "max_new_tokens": 120, "grammar": _WORDS},
        },
    ),
    "beams": ("PUT", "/api", {"prompts": ["The tide"], "beam_width": 3, "tokens_to_generate": 40}),
}


def ask(url, name):
    """The tokens, texts and logprobs, without what differs between two requests."""
    method, path, body = QUESTIONS[name]
    response = requests.request(method, url + path, json=body, timeout=PATIENCE)
    assert response.status_code == 200, response.text
    if path == "/api":
        return response.json()
    if path == "/generate_stream":
        return frames(response)
    *events, done = frames(response)
    assert done == "[DONE]"
    choices = sorted((c for event in events for c in event["choices"]), key=lambda c: c["index"])
    rows = [c["logprobs"] for c in choices if c["logprobs"]]
    columns = {key: [x for row in rows for x in row[key]] for key in rows[0]}
    return "".join(choice["text"] for choice in choices), columns


@contextlib.contextmanager
def clients(url, expected):
    """Yields a function that waits until each client has had one more answer, and the right one.

    With `then_slowly`, they leave the cores to a process that is starting, until the next call.
    """
    counts, has_ended, is_hurried = dict.fromkeys(expected, 0), threading.Event(), threading.Event()
    is_hurried.set()

    def keep_asking(name):
        while not has_ended.is_set():
            assert ask(url, name) == expected[name], name
            counts[name] += 1
            is_hurried.wait(2)

    def wait_for_answers(*, then_slowly=False):
        is_hurried.set()
        before = dict(counts)
        eventually(
            lambda: any(f.done() for f in futures) or all(counts[x] > before[x] for x in counts)
        )
        for future in filter(lambda future: future.done(), futures):
            future.result()
        if then_slowly:
            is_hurried.clear()

    with ThreadPoolExecutor(len(expected)) as pool:
        futures = [pool.submit(keep_asking, name) for name in expected]
        try:
            yield wait_for_answers
        finally:
            has_ended.set()
            is_hurried.set()
    for future in futures:
        future.result()


def metric(url, name):
    text = requests.get(url + "/metrics", timeout=PATIENCE).text
    samples = (x for family in text_string_to_metric_families(text) for x in family.samples)
    return next(sample.value for sample in samples if sample.name == name)


def descendants(process, module):
    """Those that run a module of ours, such as runtime.workers.main or loading.ranks."""
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [child] if f"lockstep.{module}" in child.cmdline() else []
    return found


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
