"""Times sixteen requests on four LoRA adapters, by turns with the same requests on none."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from lockstep import LLM, SamplingParams
from lockstep.base.options import EngineOptions
from lockstep.graph.adapting import adaptable_modules
from lockstep.loading.blueprint import read_blueprint

NUM_REQUESTS, NUM_ADAPTERS, RANK = 16, 4, 16
PROMPT_TOKENS, ANSWER_TOKENS = 32, 64


def save_adapters(model: str, folder: Path) -> dict[str, Path]:
    """Writes random adapters for all linear layers, in f32 as peft does."""
    shapes = adaptable_modules(read_blueprint(model, EngineOptions()).graph)
    random, paths = np.random.default_rng(0), {}
    for name in map(str, range(NUM_ADAPTERS)):
        (path := folder / name).mkdir()
        tensors = {
            f"base_model.model.{module}.lora_{x}.weight": random.standard_normal(shape, "f4") / 100
            for module, (outputs, inputs) in shapes.items()
            for x, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK)))
        }
        save_file(tensors, path / "adapter_model.safetensors")
        (path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK}))
        paths[name] = path
    return paths


def time_batch(llm: LLM, names: list[str | None], max_tokens: int) -> float:
    prompts = np.random.default_rng(1).integers(100, 10000, (NUM_REQUESTS, PROMPT_TOKENS)).tolist()
    params = [
        SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True, lora=name)
        for name in names * (NUM_REQUESTS // len(names))
    ]
    started = time.perf_counter()
    llm.generate(prompts, params)
    return time.perf_counter() - started


def time_phases(llm: LLM, names: list[str | None]) -> dict[str, float]:
    """Returns the tokens a second of the prompts, of the answers after them, and of both."""
    prefill, whole = time_batch(llm, names, 1), time_batch(llm, names, 1 + ANSWER_TOKENS)
    return {
        "prefill": NUM_REQUESTS * PROMPT_TOKENS / prefill,
        "decode": NUM_REQUESTS * ANSWER_TOKENS / (whole - prefill),
        "whole": NUM_REQUESTS * (1 + ANSWER_TOKENS) / whole,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantize")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        lora = save_adapters(arguments.model, Path(folder))
        llm = LLM(
            arguments.model,
            quantize=arguments.quantize,
            lora=lora,
            speculate="off",
            prefix_cache=False,
        )
    with llm:
        time_batch(llm, [*lora], 1)  # which packs them
        rounds = [
            (time_phases(llm, [None]), time_phases(llm, [*lora])) for _ in range(arguments.rounds)
        ]
    for phase in rounds[0][0]:
        pairs = [(plain[phase], adapted[phase]) for plain, adapted in rounds]
        plain, adapted = map(statistics.median, zip(*pairs, strict=True))
        shares = [second / first for first, second in pairs]
        print(
            f"{phase}: {plain:.0f} tokens/s without, {adapted:.0f} with: "
            f"{statistics.median(shares):.1%} ({min(shares):.1%} to {max(shares):.1%})"
        )


if __name__ == "__main__":
    main()
