"""How well a step would use many cores, by replaying the measured times of its tasks.

It builds the native module with simulated_pool.cpp, for which it needs cmake and nanobind. What
runs outside the pool's loops, Python included, counts as serial. Memory and caches are not
modelled.
"""

import argparse
import ctypes
import importlib.util
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import nanobind

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "simulated"
TOTALS = "measured_seconds", "simulated_seconds", "overhead_seconds"


def load_simulated_module() -> ctypes.CDLL:
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "LOCKSTEP_THREAD_POOL": "benchmarks/simulated_pool.cpp",
        "Python_EXECUTABLE": sys.executable,
        "nanobind_DIR": nanobind.cmake_dir(),
    }
    configure = ["-S", ROOT, "-B", BUILD, *(f"-D{name}={x}" for name, x in settings.items())]
    for arguments in (configure, ["--build", BUILD, "--parallel", "2"]):
        subprocess.run(["cmake", *arguments], check=True, stdout=subprocess.DEVNULL)
    (file,) = BUILD.glob("_native*.so")
    spec = importlib.util.spec_from_file_location("lockstep._native", file)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return ctypes.CDLL(file)


def simulated_seconds(library: ctypes.CDLL, run: Callable[[], Any]) -> float:
    totals = [ctypes.c_double.in_dll(library, name) for name in TOTALS]
    for total in totals:
        total.value = 0
    seconds = run().seconds
    measured, simulated, overhead = (total.value for total in totals)
    return seconds - measured - overhead + simulated


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--cores", nargs="+", type=int, default=[16, 64])
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--quantize", choices=["q8", "q4"])
    arguments = parser.parse_args()

    library = load_simulated_module()
    from lockstep.base.options import EngineOptions
    from lockstep.tools.bench import EngineBench

    counts = arguments.cores
    print("| Model |", *(f"{count} cores |" for count in counts))
    print("|---|" + "--:|" * len(counts))
    for model in arguments.models:
        options = (EngineOptions(threads=x, quantize=arguments.quantize) for x in [1, *counts])
        runs = [partial(EngineBench(model, own).prefill, arguments.tokens) for own in options]
        _, *rounds = ([simulated_seconds(library, run) for run in runs] for _ in range(4))
        shares = (
            median(seconds[0] / seconds[index] / count for seconds in rounds)
            for index, count in enumerate(counts, 1)
        )
        print(f"| {Path(model).name} |", *(f"{share:.0%} |" for share in shares), flush=True)


if __name__ == "__main__":
    main()
