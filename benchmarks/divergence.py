"""How far narrow arithmetic moves a model from fp32, here and in llama.cpp: mean KL divergence."""

import argparse
from pathlib import Path

import torch
import transformers
from llama_cpp import LlamaCpp

from lockstep import LLM, SamplingParams
from lockstep.backends.cpu.machine import default_num_threads
from lockstep.options import EngineArguments

PROSE = Path(__file__).parents[1] / "tests" / "data" / "prose.txt"
MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "1.7B")]
MODES: dict[str, EngineArguments] = {"q8": {"quantize": "q8"}, "bf16": {"activations": "bf16"}}


def lockstep_logprobs(
    model: str, options: EngineArguments, ids: list[int], vocab_size: int
) -> torch.Tensor:
    """Row i is the whole distribution of token i + 1. The prefix cache spares most of the work."""
    rows = torch.empty(len(ids), vocab_size, dtype=torch.float64)
    params = SamplingParams(max_tokens=1, logprobs=vocab_size)
    with LLM(model, **options) as llm:
        for start in range(0, len(ids), 16):
            prefixes = [ids[: i + 1] for i in range(start, min(start + 16, len(ids)))]
            for row, answer in zip(rows[start:], llm.generate(prefixes, params), strict=False):
                (top,) = answer.top_logprobs
                row[list(top)] = torch.tensor(list(top.values()), dtype=torch.float64)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source, built in build/")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--tokens", type=int, default=768)
    arguments = parser.parse_args()

    print("| Model | Arithmetic | Lockstep | llama.cpp |")
    print("|---|---|--:|--:|")
    for model in arguments.models:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        ids = tokenizer.encode(PROSE.read_text())[: arguments.tokens]
        with torch.no_grad():
            fp32 = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
            exact = fp32(torch.tensor([ids])).logits[0].double().log_softmax(-1)
        del fp32
        for mode, options in MODES.items():
            peer = LlamaCpp(
                arguments.llama_cpp, model, options.get("quantize"), default_num_threads()
            )
            theirs = torch.from_numpy(peer.logits(ids)).double().log_softmax(-1)
            ours = lockstep_logprobs(model, options, ids, exact.shape[1])
            figures = [(exact.exp() * (exact - rows)).sum(-1).mean() for rows in (ours, theirs)]
            print(
                f"| {Path(model).name} | {mode} | {figures[0]:.5f} | {figures[1]:.5f} |", flush=True
            )


if __name__ == "__main__":
    main()
