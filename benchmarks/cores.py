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
from pathlib import Path
from typing import Any

import nanobind

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "simulated"
TOTALS = "measured_seconds", "simulated_seconds", "num_loops"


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


def simulated_seconds(library: ctypes.CDLL, bench: Any, num_tokens: int) -> float:
    """Every run has the same prompt, and so the same tasks."""
    totals = [ctypes.c_double.in_dll(library, name) for name in TOTALS]
    for total in totals:
        total.value = 0
    bench.random.seed(0)
    seconds = bench.prefill(num_tokens).seconds
    measured, simulated, _ = (total.value for total in totals)
    return seconds - measured + simulated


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
        benches = [EngineBench(model, own) for own in options]
        rounds = [
            [simulated_seconds(library, x, arguments.tokens) for x in benches] for _ in range(5)
        ]
        one, *many = map(min, zip(*rounds, strict=True))
        shares = (one / seconds / count for seconds, count in zip(many, counts, strict=True))
        print(f"| {Path(model).name} |", *(f"{share:.0%} |" for share in shares), flush=True)


if __name__ == "__main__":
    main()
