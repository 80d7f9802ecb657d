"""Compiles recorded launches for an H100, in a process of its own that does not interpret."""

import json
import pkgutil
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

TARGET = GPUTarget("cuda", 90, 32)
MAX_SHARED_BYTES = 227 << 10


def _count_carried_integers(code):
    types = re.findall(r"scf\.for .* -> \((.*?)\) +:", code)
    return sum(each.split(", ").count("i32") for each in types)


def _compile(launch):
    name = json.loads(launch)["name"]
    kernel = pkgutil.resolve_name(name).preload(launch)
    assert kernel.metadata.shared <= MAX_SHARED_BYTES, f"{name} needs too much shared memory"
    ptx = kernel.asm["ptx"]
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", binary.name]
        listing = subprocess.check_output(command, text=True) if "wgmma" in ptx else ""
    return {
        "name": name,
        "ptx": ptx,
        "carried": [_count_carried_integers(kernel.asm[stage]) for stage in ("ttir", "ttgir")],
        "instructions": re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", listing),
    }


if __name__ == "__main__":
    # The kernels' modules need it only for annotations, and it is slower to import than all else.
    sys.modules["torch"] = SimpleNamespace(Tensor=object)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_target=lambda: TARGET)
    )
    for line in sys.stdin:
        print(json.dumps(_compile(line)))
