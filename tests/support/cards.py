"""Compiles recorded launches for a kind of card, in a process that does not interpret."""

import json
import pkgutil
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

# The shared memory of a program, by compute capability: A100, Ada, H100, B200 and RTX 50.
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}


def target_of(capability):
    return GPUTarget("cuda", capability, 32)


def _count_carried_integers(code):
    types = re.findall(r"scf\.for .* -> \((.*?)\) +:", code)
    return sum(each.split(", ").count("i32") for each in types)


def _compile(launch):
    name = json.loads(launch)["name"]
    kernel = pkgutil.resolve_name(name).preload(launch)
    ptx = kernel.asm["ptx"]
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", binary.name]
        listing = subprocess.check_output(command, text=True) if "wgmma" in ptx else ""
    return {
        "name": name,
        "ptx": ptx,
        "shared_bytes": kernel.metadata.shared,
        "carried": [_count_carried_integers(kernel.asm[stage]) for stage in ("ttir", "ttgir")],
        "instructions": re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", listing),
    }


if __name__ == "__main__":
    # The kernels' modules need it only for annotations, and it is slower to import than all else.
    sys.modules["torch"] = SimpleNamespace(Tensor=object)
    capability = int(sys.argv[1])
    target = target_of(capability)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_target=lambda: target)
    )
    for line in sys.stdin:
        print(json.dumps(_compile(line)))
