"""llama.cpp and ik_llama.cpp as peers: makes their GGUF files, and runs their own benchmark."""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lockstep.base.disk_cache import DiskCache
from lockstep.checkpoint.files import open_model

Settings = tuple[str, ...]

# Tried for each row; the fastest is the one that Lockstep is compared with.
SETTINGS = [("-fa", "on"), ("-fa", "off")]
BATCH_SETTINGS = [*SETTINGS, ("-fa", "on", "-kvu"), ("-fa", "off", "-kvu")]
_IK_SETTINGS = [("-fa", "on", "-rtr"), ("-fa", "off", "-rtr"), ("-fa", "on")]
_SMALL_CACHE = "-ctk", "q8_0", "-ctv", "q8_0"
_LONG_PROMPT = 2000
# Random checkpoints have another model's vocabulary, which it would not recognise.
_QWEN_CONVERTER = """
import sys
tree, is_plain = sys.argv.pop(1), sys.argv.pop(1) == "True"
sys.path[:0] = [tree, f"{tree}/gguf-py"]
import conversion.base, conversion.qwen, convert_hf_to_gguf
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "qwen35"
for model in vars(conversion.qwen).values():
    if is_plain and hasattr(model, "_SHARED_INPUT_MERGES"):
        model._SHARED_INPUT_MERGES = ()
convert_hf_to_gguf.main()
"""


class Load(NamedTuple):
    num_requests: int
    num_prompt_tokens: int
    num_tokens: int  # that each request decodes


class Speeds(NamedTuple):
    prefill: float
    decode: float


def run(*command: object) -> str:
    """Returns both outputs as one, since ik_llama.cpp prints its results among its log."""
    outputs = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(list(map(str, command)), **outputs, errors="replace", check=False)
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{done.stdout[-2000:]}")
    return done.stdout


class LlamaCpp:
    name = "llama.cpp"

    def __init__(self, tree: Path, model: str, kind: str, num_threads: int) -> None:
        """`tree` is llama.cpp's source, built in build/. The GGUF files go there too."""
        self._tree = tree.resolve()
        self._programs = self._tree / "build" / "bin"
        self._num_threads = num_threads
        self.file = self._file_of(model, kind)

    def _file_of(self, model: str, kind: str, is_plain: bool = False) -> Path:
        """The converter spells its kinds in lower case, and llama-quantize in capitals.

        It joins some of Qwen3.5's tensors, unless the file `is_plain`.
        """
        folder = open_model(model, None, DiskCache()).require("config.json").parent
        is_qwen = "qwen3_5" in json.loads((folder / "config.json").read_text())["model_type"]
        is_plain &= is_qwen
        file = self._tree / "build" / f"{Path(model).name}{'-plain' * is_plain}-{kind}.gguf"
        if not file.exists():
            draft = file.with_suffix(".part")
            if kind.islower():
                # The converter would write an empty file if the weights were not downloaded.
                run(sys.executable, "-m", "lockstep", "models", "pull", model)
                converter = self._tree / "convert_hf_to_gguf.py"
                program = ["-c", _QWEN_CONVERTER, self._tree, is_plain] if is_qwen else [converter]
                options = "--outtype", kind, "--outfile", draft, *["--no-mtp"] * is_qwen
                run(sys.executable, *program, folder, *options)
            else:
                floats = self._file_of(model, "bf16", is_plain)
                run(self._tree / "build" / "bin" / "llama-quantize", floats, draft, kind)
            draft.rename(file)
        return file

    def projector(self, model: str, kind: str) -> Path:
        """Returns the file of the model's vision tower, for `--mmproj`."""
        folder = open_model(model, None, DiskCache()).require("config.json").parent
        file = self._tree / "build" / f"mmproj-{Path(model).name}-{kind}.gguf"
        if not file.exists():
            draft = file.with_suffix(".part")
            options = "--mmproj", "--outtype", kind, "--outfile", draft
            run(sys.executable, self._tree / "convert_hf_to_gguf.py", folder, *options)
            draft.rename(file)
        return file

    def settings_for(self, load: Load) -> list[Settings]:
        if load.num_prompt_tokens > _LONG_PROMPT:
            return [*SETTINGS, (*SETTINGS[0], *_SMALL_CACHE)]
        return BATCH_SETTINGS if load.num_requests > 1 else SETTINGS

    def time(self, load: Load, settings: Settings) -> Speeds:
        context = load.num_requests * (load.num_prompt_tokens + load.num_tokens + 256)
        output = run(
            self._programs / "llama-batched-bench",
            *("-m", self.file, "-t", self._num_threads, "-tb", self._num_threads, "-c", context),
            *("-npl", load.num_requests, "-npp", load.num_prompt_tokens, "-ntg", load.num_tokens),
            *settings,
        )
        cells = [line for line in output.splitlines() if line.startswith("|")][-1].split("|")
        return Speeds(float(cells[6]), float(cells[8]))

    def server_command(
        self, num_slots: int, settings: Settings, context: int = 256
    ) -> list[object]:
        return [
            *(self._programs / "llama-server", "-m", self.file, "-t", self._num_threads),
            *("-np", num_slots, "-c", context * num_slots, *settings),
        ]

    def logits(self, token_ids: list[int], count: int, kv_dtype: str) -> NDArray[np.float32]:
        """A row for each of the last tokens."""
        program, output = self._programs / "lockstep-logits", self._tree / "build" / "logits.f32"
        run(
            *("c++", "-O2", "-std=c++17", Path(__file__).with_name("llama_logits.cpp")),
            *("-I", self._tree / "include", "-I", self._tree / "ggml" / "include"),
            *("-L", self._programs, f"-Wl,-rpath,{self._programs}", "-lllama", "-o", program),
        )
        run(program, self.file, self._num_threads, kv_dtype, count, output, *token_ids)
        logits = np.fromfile(output, np.float32).reshape(count, -1)
        output.unlink()
        return logits


class IkLlamaCpp(LlamaCpp):
    name = "ik_llama.cpp"

    def __init__(
        self, tree: Path, llama_cpp: Path, model: str, kind: str, num_threads: int
    ) -> None:
        """It reads llama.cpp's files, but not their joined tensors."""
        self._tree, self._num_threads = llama_cpp.resolve(), num_threads
        self._programs = tree.resolve() / "build" / "bin"
        self.file = self._file_of(model, kind, is_plain=True)

    def settings_for(self, load: Load) -> list[Settings]:
        if load.num_prompt_tokens > _LONG_PROMPT:
            return [_IK_SETTINGS[0], (*_IK_SETTINGS[0], *_SMALL_CACHE)]
        return _IK_SETTINGS
