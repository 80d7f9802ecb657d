"""Runs Triton kernels on the GPU if there is one, and otherwise in Triton's interpreter.

The interpreter's `tl.dot` gives garbage on bf16, its `tl.fma` rounds twice, and it has no races.
So `compile_for` also puts the same launches through the real compiler.
"""

import contextlib
import dataclasses
import functools
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.compiler import make_backend
from triton.runtime import interpreter, jit

from lockstep.backends.cuda import tiles
from support import cards

INTERPRETED = not torch.cuda.is_available()
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
needs_gpu = pytest.mark.skipif(INTERPRETED, reason="there is no GPU")

# Triton reads this as it is imported, so conftest.py sets it.
assert isinstance(tl.sum, interpreter.InterpretedFunction) == INTERPRETED, "see TRITON_INTERPRET"


class Compiled(NamedTuple):
    name: str
    ptx: str
    shared_bytes: int
    carried: list[int]  # the integers that loops carry, before and after Triton optimises
    instructions: list[str]  # of the machine, if it has a product

    @property
    def inexact_instructions(self):
        """Those whose rounding IEEE 754 does not fix, or that the assembler may fuse."""
        inexact = r"\S+\.(?:approx|full|ftz|tf32)\b\S*|\b(?:add|sub|mul)\.f(?:32|64)\b"
        return set(re.findall(inexact, self.ptx))


@contextlib.contextmanager
def recorded_launches(capability=90):
    """Yields a list that fills with the distinct launches, specialised as a GPU would have them.

    No kernel runs, so real shapes cost nothing: `torch.empty` will do for them.
    """
    kind = interpreter.InterpretedFunction if INTERPRETED else jit.JITFunction
    launches, target = [], cards.target_of(capability)

    def record(kernel, *args, grid, warmup, **options):
        if (launch := _describe(kernel, args, options, target)) not in launches:
            launches.append(launch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "run", record)
        patch.setattr(tiles, "MULTIPROCESSORS", 132)  # the interpreter's few would choose others
        patch.setattr(tiles, "CARD", tiles.Card(capability, cards.SHARED_BYTES[capability]))
        yield launches


def compile_for(capability, launch_all):
    """Compiles what that launches, with no GPU. It fails if a kernel would not fit such a card."""
    with recorded_launches(capability) as launches:
        launch_all()
    assert launches, "nothing was launched"
    done = subprocess.run(
        [sys.executable, "-m", "support.cards", str(capability)],
        input="\n".join(launches),
        env={**os.environ, "TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parent.parent,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    kernels = [Compiled(**json.loads(line)) for line in done.stdout.splitlines()]
    too_large = [
        f"{x.name} takes {x.shared_bytes} bytes with {json.loads(launch)['constant_vals']}"
        for x, launch in zip(kernels, launches, strict=True)
        if x.shared_bytes > cards.SHARED_BYTES[capability]
    ]
    assert not too_large, "\n".join(too_large)
    return kernels


@functools.cache
def _binder_of(kernel, target):
    twin = jit.JITFunction(kernel.fn, **kernel.kwargs) if INTERPRETED else kernel
    backend = make_backend(target)
    return twin, backend, jit.create_function_from_signature(twin.signature, twin.params, backend)


def _describe(kernel, args, options, target):
    twin, backend, bind = _binder_of(kernel, target)
    parsed, signature, constants, attributes = twin._pack_args(
        backend, options, *bind(*args, **options)
    )
    name = f"{kernel.fn.__module__}.{kernel.fn.__qualname__}"
    serialize = jit.serialize_specialization_data
    fields = name, signature, constants, attributes, parsed, "", target
    return serialize(*fields[: serialize.__code__.co_argcount])  # 3.6 takes no target


def _adapt_interpreter():
    """Stops the interpreter from patching the language at each call, which is most of its time."""
    patch_language, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched:
            names = {m.__name__ for m in function.__globals__.values() if inspect.ismodule(m)}
            languages = frozenset(names & {tl.__name__, tl.core.__name__})
            if languages not in patched:
                patch_language(function)
                # 3.6's own fails from NumPy 2.4 on.
                tl.tensor.__index__ = lambda scalar: int(scalar.handle.data.item())
            patched.update([function.__module__, languages])
        return interpreter._LangPatchScope()

    launch = interpreter.GridExecutor.__call__
    # Masked lanes overflow and divide by zero, as they do on a GPU.
    interpreter.GridExecutor.__call__ = np.errstate(all="ignore")(launch)
    interpreter._patch_lang = patch_once
    # These checks are half of the time that is left, and nothing reads them.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


if INTERPRETED:
    _adapt_interpreter()
