"""Seconds from the start of a process to an answer of one token, with the weights packed before."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from cases import Ask, Inputs
from dialects import CHAT, COMPLETIONS, serving
from interfaces import write_requests

NUM_ROUNDS = 3

_PYTHON = """
import json, sys
from lockstep import LLM, SamplingParams
model, text, is_chat, schema = json.loads(sys.argv[1])
llm, params = LLM(model, quantize="q8"), SamplingParams(max_tokens=1, json_schema=schema)
llm.chat([{"role": "user", "content": text}], params) if is_chat else llm.generate(text, params)
"""
# The back end's load and the tokenizer are what any way in has to wait for.
_ENGINE = """
import sys, time
from lockstep.base.options import EngineOptions
from lockstep.loading.starting import load_weights
started = time.perf_counter()
load_weights(sys.argv[1], EngineOptions(quantize="q8"))
print(time.perf_counter() - started)
"""


class StartUps:
    """Each method returns the seconds, or None if that way in cannot ask this."""

    def __init__(self, model: str, folder: Path) -> None:
        self._model, self._folder = model, folder

    def engine(self, ask: Ask, is_chat: bool) -> float:
        return float(_python("-c", _ENGINE, self._model))

    def command(self, ask: Ask, is_chat: bool) -> float | None:
        flags = ["--max-tokens=1", *(["--chat"] if is_chat else [])]
        return None if ask.schema else self._lockstep("generate", ask.text, *flags)

    def python(self, ask: Ask, is_chat: bool) -> float:
        return _seconds("-c", _PYTHON, json.dumps([self._model, ask.text, is_chat, ask.schema]))

    def server(self, ask: Ask, is_chat: bool) -> float:
        started = time.perf_counter()
        with serving(self._folder / "start.log", *self._words("serve")) as server:
            server.prepare(CHAT if is_chat else COMPLETIONS, [ask])()
            return time.perf_counter() - started

    def batch(self, ask: Ask, is_chat: bool) -> float:
        self._files = write_requests(self._folder, [ask], CHAT if is_chat else COMPLETIONS)
        return self._lockstep("batch", *self._files)

    def audit(self, ask: Ask, is_chat: bool) -> float:
        return self._lockstep("audit", *self._files)

    def evaluate(self, ask: Ask, is_chat: bool) -> float | None:
        """Only once, as nearly all of it is the harness's own imports."""
        if is_chat:
            return None
        (data := self._folder / "data.jsonl").write_text(json.dumps({"text": ask.text}))
        task = {
            "task": "one",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": str(data), "cache_dir": str(self._folder)},
            "test_split": "train",
            "output_type": "loglikelihood",
            "doc_to_text": "text",
            "doc_to_target": "text",
        }
        (path := self._folder / "one.yaml").write_text(json.dumps(task))
        return self._lockstep("eval", "--tasks", str(path))

    def _words(self, command: str, *words: str) -> list[str]:
        return ["-m", "lockstep", command, self._model, "--quantize", "q8", *words]

    def _lockstep(self, *words: str) -> float:
        return _seconds(*self._words(*words))


def _python(*words: str) -> str:
    done = subprocess.run([sys.executable, *words], input="", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def _seconds(*words: str) -> float:
    started = time.perf_counter()
    _python(*words)
    return time.perf_counter() - started


def print_start_ups(model: str, folder: Path, inputs: Inputs) -> None:
    own = StartUps(model, folder)
    columns: dict[str, Callable[[Ask, bool], float | None]] = {
        "Engine's load": own.engine,
        "Command": own.command,
        "Python": own.python,
        "Server": own.server,
        "Batch": own.batch,
        "Audit": own.audit,
        "Eval": own.evaluate,
    }
    rows = {
        "A prompt": (Ask(inputs.words(4), 1), False),
        "A chat": (Ask(inputs.words(4), 1), True),
        "A chat with a schema": (Ask(inputs.words(4), 1, schema=inputs.schema(4)), True),
    }
    print(f"| Start-up, in seconds | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for label, row in rows.items():
        cells = []
        for name, measure in columns.items():
            times = [measure(*row) for _ in range(1 if name == "Eval" else NUM_ROUNDS)]
            cells.append("" if None in times else f"{median(times):.2f}")
        print(f"| {label} | {' | '.join(cells)} |", flush=True)
