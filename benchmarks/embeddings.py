"""Texts a second, of mixed lengths, beside sentence-transformers, ONNX Runtime and llama.cpp.

It needs onnxruntime. Each peer gets the settings that were fastest in a trial on part of the texts.
"""

import argparse
import base64
import contextlib
import math
import random
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import onnxruntime
import requests
from figures import spread
from huggingface_hub import hf_hub_download
from llama_cpp import LlamaCpp
from numpy.typing import NDArray
from sentence_transformers import SentenceTransformer
from serving import WORDS, running
from tokenizers import Tokenizer

from lockstep import LLM
from lockstep.base.machine import default_num_threads

MODEL, ONNX_COPY = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
LEAST_WORDS, MOST_WORDS = 4, 180
BATCH_SIZES = 1, 4, 16, 64

Vectors = NDArray[np.float32]
Embed = Callable[[list[str]], Vectors]


def random_texts(count: int) -> list[str]:
    """Their lengths are spread evenly on a logarithmic scale."""
    chance, ends = random.Random(0), (math.log(LEAST_WORDS), math.log(MOST_WORDS))
    lengths = (round(math.exp(chance.uniform(*ends))) for _ in range(count))
    return [" ".join(chance.choices(WORDS, k=length)) for length in lengths]


def over_http(url: str, texts: list[str]) -> Vectors:
    body = {"input": texts, "encoding_format": "base64"}
    data = requests.post(f"{url}/v1/embeddings", json=body, timeout=600).json()["data"]
    return np.stack([np.frombuffer(base64.b64decode(x["embedding"]), np.float32) for x in data])


def by_onnx(filename: str) -> list[Embed]:
    """As in sentence-transformers, texts of like lengths share a batch."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = default_num_threads()
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_COPY, filename), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def embed(batch_size: int, texts: list[str]) -> Vectors:
        encoded = [x.ids for x in tokenizer.encode_batch_fast(texts)]
        order, sums = np.argsort(list(map(len, encoded))), []
        for start in range(0, len(texts), batch_size):
            batch = [encoded[index] for index in order[start : start + batch_size]]
            ids = np.array([x + [0] * (len(batch[-1]) - len(x)) for x in batch])
            mask = (ids > 0).astype(np.int64)
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            sums.append(mask[:, None].astype(np.float32) @ session.run(None, inputs)[0])
        vectors = np.concatenate(sums)[np.argsort(order), 0]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return [partial(embed, size) for size in BATCH_SIZES]


def by_llama_cpp(stack: contextlib.ExitStack, tree: Path, kind: str) -> list[Embed]:
    peer = LlamaCpp(tree, MODEL, kind, default_num_threads())
    commands = (
        peer.server_command(num_slots, ("--embeddings", "-fa", flash, "-cram", "0"))
        for num_slots in (1, 4, 16)
        for flash in ("on", "off")
    )
    return [partial(over_http, stack.enter_context(running(*x))) for x in commands]


def rate(embed: Embed, texts: list[str]) -> float:
    time.sleep(0.3)  # until the last engine's threads have stopped spinning
    started = time.perf_counter()
    embed(texts)
    return len(texts) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source, built in build/")
    parser.add_argument("--texts", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    texts, reference = random_texts(arguments.texts), SentenceTransformer(MODEL)
    with contextlib.ExitStack() as stack:
        serve = sys.executable, "-m", "lockstep", "serve", MODEL, "--quantize", "q8"
        variants: dict[str, list[Embed]] = {
            "Lockstep, q8": [stack.enter_context(LLM(MODEL, quantize="q8")).embed],
            "The same over HTTP": [partial(over_http, stack.enter_context(running(*serve)))],
            "ONNX Runtime, int8": by_onnx("onnx/model_quantized.onnx"),
            "llama.cpp, Q8_0": by_llama_cpp(stack, arguments.llama_cpp, "q8_0"),
            "Lockstep, fp32": [stack.enter_context(LLM(MODEL)).embed],
            "ONNX Runtime, fp32": by_onnx("onnx/model.onnx"),
            "llama.cpp, fp32": by_llama_cpp(stack, arguments.llama_cpp, "f32"),
            "sentence-transformers": [partial(reference.encode, batch_size=x) for x in (8, 32)],
        }
        some = texts[:200]
        engines = {name: max(own, key=lambda x: rate(x, some)) for name, own in variants.items()}
        rounds = [[rate(x, texts) for x in engines.values()] for _ in range(arguments.rounds)]
        exact = reference.encode(some)
        print("| Engine | Texts/s | Lockstep's q8 against it | Mean distance from fp32 |")
        print("|---|--:|---|--:|")
        for index, (name, embed) in enumerate(engines.items()):
            ratios = spread([own[0] / own[index] for own in rounds]) if index else ""
            error = np.linalg.norm(embed(some) - exact, axis=1).mean()
            print(f"| {name} | {median(x[index] for x in rounds):.0f} | {ratios} | {error:.2g} |")


if __name__ == "__main__":
    main()
