"""How far narrow arithmetic moves a model from fp32, here and in llama.cpp: mean KL divergence."""

import argparse
from pathlib import Path

import gguf
import torch
import transformers
from llama_cpp import LlamaCpp
from speed import MODES

from lockstep import LLM, SamplingParams
from lockstep.base.machine import default_num_threads
from lockstep.base.options import EngineArguments, EngineOptions
from lockstep.loading.model import load

PROSE = Path(__file__).parents[1] / "tests" / "data" / "prose.txt"
MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "1.7B")]


def lockstep_logprobs(
    model: str | Path, options: EngineArguments, ids: list[int], vocab_size: int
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


def divergence(exact: torch.Tensor, logprobs: torch.Tensor) -> float:
    return float((exact.exp() * (exact - logprobs)).sum(-1).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source, built in build/")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--files", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--tokens", type=int, default=768)
    arguments = parser.parse_args()

    print("| Model | Weights | Lockstep | llama.cpp | Lockstep's MB | llama.cpp's MB |")
    print("|---|---|--:|--:|--:|--:|")
    for model in arguments.models:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        ids = tokenizer.encode(PROSE.read_text())[: arguments.tokens]
        with torch.no_grad():
            fp32 = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
            exact = fp32(torch.tensor([ids])).logits[0].double().log_softmax(-1)
        del fp32
        for kind in arguments.files:
            peer = LlamaCpp(arguments.llama_cpp, model, kind, default_num_threads())
            theirs = divergence(exact, torch.from_numpy(peer.logits(ids)).double().log_softmax(-1))
            their_bytes = sum(tensor.n_bytes for tensor in gguf.GGUFReader(peer.file).tensors)
            for mode, options in MODES[kind].items():
                source, options = (peer.file, {}) if options is None else (model, options)
                ours = divergence(exact, lockstep_logprobs(source, options, ids, exact.shape[1]))
                our_bytes = load(source, EngineOptions.parse(options))[1].weight_bytes
                print(
                    f"| {Path(model).name} | {mode} | {ours:.5f} | {theirs:.5f} "
                    f"| {our_bytes / 1e6:.0f} | {their_bytes / 1e6:.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
