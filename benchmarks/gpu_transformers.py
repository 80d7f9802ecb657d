"""transformers at its fastest, in a process of its own: decode is compiled, with a static cache."""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import torch
import transformers
from gpu_timing import DEVICE, IS_GPU

MAX_BATCH = 256  # as many as Lockstep runs at once

Load = tuple[int, int, int]  # requests, and the tokens of each in and out


class Transformers:
    """A process that starts compiling at once, beside whatever else is loading."""

    def __init__(self, folder: Path, loads: list[Load]) -> None:
        command = [sys.executable, __file__, folder, json.dumps(loads)]
        pipe = subprocess.PIPE
        self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, bufsize=1)

    def wait_until_ready(self) -> None:
        self._child.stdout.readline()

    def time(self, load: Load) -> float:
        """Returns the seconds, or NaN once it has failed, so that no other figure is lost."""
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(load), file=self._child.stdin)
        return float(self._child.stdout.readline() or "nan")

    def close(self) -> None:
        self._child.kill()
        self._child.wait()


class _Generator:
    def __init__(self, model: transformers.PreTrainedModel, load: Load) -> None:
        num_requests, num_in, self._num_out = load
        self._num_batches = -(-num_requests // MAX_BATCH)
        self._model, self._shape = model, (num_requests // self._num_batches, num_in)
        assert num_requests % self._num_batches == 0, "the batches have one shape"
        # A prompt alone is faster without: a static cache rules out flash attention.
        self._cache = None
        if self._num_out > 1:
            self._cache = transformers.StaticCache(model.config, num_in + self._num_out)
        for _ in range(2):
            self._generate(min(4, self._num_out))

    def time(self) -> float:
        started = time.perf_counter()
        for _ in range(self._num_batches):
            self._generate(self._num_out)
        return time.perf_counter() - started

    def _generate(self, num_out: int) -> None:
        prompts = torch.randint(self._model.config.vocab_size, self._shape, device=DEVICE)
        if self._cache is not None:
            self._cache.reset()
        tokens = self._model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=num_out,
            do_sample=False,
            cache=self._cache,
            compile_config=transformers.CompileConfig(dynamic=False) if IS_GPU else None,
        ).cpu()
        assert tokens.shape[1] == prompts.shape[1] + num_out


def _serve(folder: str, loads: str) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16").to(DEVICE)
    generators = {tuple(load): _Generator(model, load) for load in json.loads(loads)}
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        print(generators[tuple(json.loads(line))].time(), file=replies, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
