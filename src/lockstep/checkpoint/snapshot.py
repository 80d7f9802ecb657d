"""Copies a model's folder, so that a lost worker can load it again after it was overwritten."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from lockstep.base.errors import ModelError, one_line

# A trainer's folder also has its optimiser's state, and may have earlier steps in subfolders.
_PATTERNS = (
    *("*.safetensors", "*.gguf", "*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt"),
    "additional_chat_templates/*.jinja",
)


@contextlib.contextmanager
def snapshot(folder: Path, resolve: Callable[[Path], Path]) -> Iterator[Path]:
    """Yields a folder with the same model. `resolve` follows a file's links, and may refuse it."""
    with contextlib.ExitStack() as stack:
        try:
            target = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lockstep-")))
            stamps = _stamps(folder, resolve)
            for name, (source, *_) in stamps.items():
                # It has no name, so its bytes are freed even if this process is killed.
                copy = stack.enter_context(tempfile.TemporaryFile())
                stack.callback(copy.truncate, 0)  # or a mapping would keep them until collected
                link = target / name
                link.parent.mkdir(exist_ok=True)
                link.symlink_to(f"/proc/{os.getpid()}/fd/{copy.fileno()}")
                shutil.copyfile(source, link)
            if _stamps(folder, resolve) != stamps:
                raise ModelError(f"{folder} changed while it was read; try again")
        except OSError as error:
            raise ModelError(f"cannot copy {folder} to TMPDIR: {one_line(error)}") from None
        yield target


def _stamps(folder: Path, resolve: Callable[[Path], Path]) -> dict[Path, tuple[Path, int, int]]:
    stamps = {}
    for path in (path for pattern in _PATTERNS for path in folder.glob(pattern)):
        if not (source := resolve(path)).is_file():
            raise ModelError(f"{path} is not a file")
        status = source.stat()
        stamps[path.relative_to(folder)] = source, status.st_size, status.st_ctime_ns
    return stamps
