"""The benchmark reaches into the back end, and must still run on the day that there is a GPU."""

import runpy
import sys
import tempfile
from pathlib import Path

import pytest

from support import gpu, tensor_cores  # noqa: F401

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.skipif(not gpu.INTERPRETED, reason="scripts/test-gpu runs the benchmark itself")
@pytest.mark.parametrize("rows", ["tiny tiny-deep", "tiny --q8"])
def test_the_benchmark_runs_and_its_cublas_variant_agrees(monkeypatch, tmp_path, capsys, rows):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    arguments = f"--rows {rows} --rounds 1 --no-transformers"
    monkeypatch.setattr(sys, "argv", ["", *arguments.split()])
    runpy.run_path(str(BENCHMARKS / "gpu.py"), run_name="__main__")
    assert capsys.readouterr().out.count("| A tiny shape") == rows.count("tiny")
