"""`lockstep` with a GPU that takes no time: all of the host's code runs, and no kernel does."""

import itertools
import os
import runpy
import sys
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"

import torch

from lockstep.backends.cuda import runner
from lockstep.backends.cuda.sampling.sampler import Batch, Sampler
from lockstep.runtime.workers import process

_PICKS = itertools.cycle(torch.randint(300, 20_000, (997, 2048), dtype=torch.int32))


def _pick(sampler: Sampler, logits: torch.Tensor, fed: torch.Tensor, batch: Batch) -> None:
    batch._alternatives.zero_()
    sampler.tokens.copy_(next(_PICKS)[: len(sampler.tokens)])


Sampler.launch = _pick
runner._Stage.run = runner.copy_pages = lambda *arguments: None
torch.set_num_threads(1)

if __name__ == "__main__":
    if sys.argv[1] == "serve":
        os.environ["PYTHONPATH"], process._MAIN = str(Path(__file__).parent), "idle_device"
    runpy.run_module("lockstep" if sys.argv[1] == "serve" else process._MAIN, run_name="__main__")
