"""llama.cpp as a peer: makes its GGUF files, and runs its own benchmark programs."""

import json
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lockstep.base.disk_cache import DiskCache
from lockstep.checkpoint.files import open_model
from lockstep.tools.bench import DECODE_PROMPT_TOKENS

# Tried for each row; the fastest is the one that Lockstep is compared with.
SETTINGS = [("-fa", "on"), ("-fa", "off")]
BATCH_SETTINGS = [*SETTINGS, ("-fa", "on", "-kvu"), ("-fa", "off", "-kvu")]
_MAX_TESTS = 100


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


class LlamaCpp:
    def __init__(self, tree: Path, model: str, kind: str, num_threads: int) -> None:
        """`tree` is llama.cpp's source, built in build/. The GGUF files go there too."""
        self._tree = tree.resolve()
        self._programs = self._tree / "build" / "bin"
        self._num_threads = num_threads
        self.file = self._file_of(model, kind)

    def _file_of(self, model: str, kind: str) -> Path:
        """The converter spells its kinds in lower case, and llama-quantize in capitals."""
        file = self._tree / "build" / f"{Path(model).name}-{kind}.gguf"
        if not file.exists():
            draft = file.with_suffix(".part")
            if kind.islower():
                folder = open_model(model, None, DiskCache()).require("config.json").parent
                converter = self._tree / "convert_hf_to_gguf.py"
                run(sys.executable, converter, folder, "--outtype", kind, "--outfile", draft)
            else:
                run(self._programs / "llama-quantize", self._file_of(model, "bf16"), draft, kind)
            draft.rename(file)
        return file

    def prefill(self, num_tokens: int, settings: tuple[str, ...]) -> float:
        return self._llama_bench("-p", num_tokens, "-n", 0, *settings)

    def decode(self, num_requests: int, num_tokens: int, settings: tuple[str, ...]) -> float:
        if num_requests == 1:
            return self._llama_bench("-p", 0, "-n", num_tokens, *settings)
        output = run(
            self._programs / "llama-batched-bench",
            *("-m", self.file, "-t", self._num_threads, "-tb", self._num_threads),
            *("-c", 256 * num_requests, "-npp", DECODE_PROMPT_TOKENS, "-ntg", num_tokens),
            *("-npl", num_requests, "--output-format", "jsonl", *settings),
        )
        return float(json.loads(output[output.index("{") : output.rindex("}") + 1])["speed_tg"])

    @contextmanager
    def decoder_at_depth(
        self, depth: int, num_tokens: int, settings: tuple[str, ...]
    ) -> Iterator[Callable[[], float]]:
        """One llama-bench fills its cache once, and is held in its pause between two tests."""
        tests = ",".join([str(num_tokens)] * _MAX_TESTS)
        command = self._bench_command("-p", 0, "-n", tests, "-d", depth, "--delay", 1, *settings)
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as bench:

            def decode() -> float:
                assert bench.stdout is not None
                bench.send_signal(signal.SIGCONT)
                line = bench.stdout.readline() or sys.exit(f"this failed, or ran out: {command}")
                bench.send_signal(signal.SIGSTOP)
                return float(json.loads(line)["avg_ts"])

            try:
                decode()
                yield decode
            finally:
                bench.kill()

    def server_command(self, num_slots: int, settings: tuple[str, ...]) -> list[object]:
        return [
            *(self._programs / "llama-server", "-m", self.file, "-t", self._num_threads),
            *("-np", num_slots, "-c", 256 * num_slots, *settings),
        ]

    def logits(self, token_ids: list[int]) -> NDArray[np.float32]:
        """A row for each token."""
        program, output = self._programs / "lockstep-logits", self._tree / "build" / "logits.f32"
        run(
            *("c++", "-O2", "-std=c++17", Path(__file__).with_name("llama_logits.cpp")),
            *("-I", self._tree / "include", "-I", self._tree / "ggml" / "include"),
            *("-L", self._programs, f"-Wl,-rpath,{self._programs}", "-lllama", "-o", program),
        )
        run(program, self.file, self._num_threads, output, *token_ids)
        logits = np.fromfile(output, np.float32).reshape(len(token_ids), -1)
        output.unlink()
        return logits

    def _bench_command(self, *arguments: object) -> list[str]:
        common = ("-m", self.file, "-t", self._num_threads, "-r", 1, "-o", "jsonl")
        return list(map(str, (self._programs / "llama-bench", *common, *arguments)))

    def _llama_bench(self, *arguments: object) -> float:
        return float(json.loads(run(*self._bench_command(*arguments)))["avg_ts"])
