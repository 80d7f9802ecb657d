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
    model: str | Path, options: EngineArguments, ids: list[int], shape: torch.Size
) -> torch.Tensor:
    """The whole distribution after each of the last tokens. The prefix cache spares most work."""
    rows, first = torch.empty(shape, dtype=torch.float64), len(ids) - shape[0]
    params = SamplingParams(max_tokens=1, logprobs=shape[1])
    with LLM(model, **options) as llm:
        for start in range(first, len(ids), 16):
            prefixes = [ids[: i + 1] for i in range(start, min(start + 16, len(ids)))]
            for row, answer in zip(
                rows[start - first :], llm.generate(prefixes, params), strict=False
            ):
                (top,) = answer.top_logprobs
                row[list(top)] = torch.tensor(list(top.values()), dtype=torch.float64)
    return rows


def divergence(exact: torch.Tensor, logprobs: torch.Tensor) -> float:
    return float((exact.exp() * (exact - logprobs)).sum(-1).mean())


def compare(
    model: str, options: EngineArguments | None, peer: LlamaCpp, ids: list[int], exact: torch.Tensor
) -> str:
    """llama.cpp gets the same type of KV cache."""
    source, options = (peer.file, {}) if options is None else (model, options)
    logits = torch.from_numpy(peer.logits(ids, len(exact), options.get("kv_dtype") or "f16"))
    theirs = divergence(exact, logits.double().log_softmax(-1))
    their_bytes = sum(tensor.n_bytes for tensor in gguf.GGUFReader(peer.file).tensors)
    ours = divergence(exact, lockstep_logprobs(source, options, ids, exact.shape))
    our_bytes = load(source, EngineOptions.parse(options))[1].weight_bytes
    return f"{ours:.5f} | {theirs:.5f} | {our_bytes / 1e6:.0f} | {their_bytes / 1e6:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source, built in build/")
    parser.add_argument("--models", nargs="+", default=MODELS)
    modes = [mode for own in MODES.values() for mode in own]
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes)
    parser.add_argument("--text", type=Path, default=PROSE)
    parser.add_argument("--tokens", type=int, default=768)
    parser.add_argument("--last", type=int, help="compare only after so many of the last tokens")
    arguments = parser.parse_args()

    print("| Model | Weights | Lockstep | llama.cpp | Lockstep's MB | llama.cpp's MB |")
    print("|---|---|--:|--:|--:|--:|")
    for model in arguments.models:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        ids = tokenizer.encode(arguments.text.read_text())[: arguments.tokens]
        count = arguments.last or len(ids)
        with torch.no_grad():
            fp32 = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
            logits = fp32(torch.tensor([ids]), logits_to_keep=count, use_cache=False).logits
            exact = logits[0].double().log_softmax(-1)
        del fp32
        for kind, own in MODES.items():
            for mode in filter(arguments.modes.__contains__, own):
                peer = LlamaCpp(arguments.llama_cpp, model, kind, default_num_threads())
                figures = compare(model, own[mode], peer, ids, exact)
                print(f"| {Path(model).name} | {mode} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
