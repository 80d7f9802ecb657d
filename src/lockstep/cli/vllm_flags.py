"""Gives advice on vLLM's usual flags. None is accepted, and one error explains them all."""

import os
from collections.abc import Sequence
from typing import Any

from typer.core import TyperCommand

from lockstep.base.errors import OptionError

_REPLACED = {
    "--model": "MODEL, with no flag",
    "--max-model-len": "--max-context, as a plain number",
    "--max-num-batched-tokens": "--max-batch-tokens",
    "--max-logprobs": "--max-alternatives",
    "--tensor-parallel-size -tp": "--tp",
    "--data-parallel-size -dp": "--replicas, with --ray",
    "--quantization -q": "--quantize q8 or q4, and unquantised weights",
    "--gpu-memory-utilization --kv-cache-memory-bytes": "--kv-cache-size",
    "--no-enable-prefix-caching": "--no-prefix-cache",
    "--speculative-config": "--speculate ngram, or --speculate MODEL",
    "--lora-modules": "--lora NAME=PATH, once for each",
    "--seed": "each request a seed, or --default-seed",
    "--allowed-origins": "--cors-allow-origin, once for each",
    "--enable-log-requests": "--log-prompts",
    "--download-dir": "the variable HF_HUB_CACHE",
    "--config": "its settings as flags",
    "--default-chat-template-kwargs": "chat_template_kwargs in each request",
    "--generation-config": "--no-generation-config in place of its value vllm",
    "--override-generation-config": "sampling options in each request",
}
# These turn on what is always on, say what the model's files say, or tune what Lockstep lacks.
_NEEDLESS = """
    --enable-prefix-caching --enable-chunked-prefill --enable-auto-tool-choice --tool-call-parser
    --reasoning-parser --enable-prompt-tokens-details --enable-request-id-headers
    --enable-tokenizer-info-endpoint --guided-decoding-backend --structured-outputs-config
    --max-num-seqs --block-size --swap-space --cpu-offload-gb --enforce-eager --async-scheduling
    --distributed-executor-backend --load-format --tokenizer-mode --chat-template-content-format
    --disable-log-requests --disable-log-stats --uvicorn-log-level
    --enable-lora --max-loras --max-cpu-loras --max-lora-rank --task --runner
"""
_MISSING = {
    "--limit-mm-per-prompt": "audio or video in a prompt, and no flag to limit images",
    "--pipeline-parallel-size -pp": "pipeline parallelism",
    "--tokenizer --hf-overrides": "way to override the model's files",
    "--ssl-keyfile --ssl-certfile --root-path --uds": "TLS, path prefix or Unix socket of its own",
}

ADVICE = {
    flag: advice
    for flags, advice in [
        *((flags, f"give {ours}") for flags, ours in _REPLACED.items()),
        (_NEEDLESS, "leave it out"),
        *((flags, f"Lockstep has no {feature}") for flags, feature in _MISSING.items()),
    ]
    for flag in flags.split()
}


class ServeCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if lines := _advice_on(args):
            ctx.fail("\n".join(["These flags are vLLM's:", *lines]))
        return super().parse_args(ctx, args)


def _advice_on(arguments: Sequence[str]) -> list[str]:
    # vLLM takes _ for -, and --flag.key for a key of a flag's JSON.
    names = (x.partition("=")[0].partition(".")[0].replace("_", "-") for x in arguments)
    return [f"{name}: {ADVICE[name]}" for name in dict.fromkeys(names) if name in ADVICE]


def check_vllm_key(api_key: str | None) -> None:
    """Refuses VLLM_API_KEY alone, which would otherwise leave the server without a key."""
    if api_key is None and os.environ.get("VLLM_API_KEY"):
        raise OptionError(
            "Lockstep does not read VLLM_API_KEY; name it LOCKSTEP_API_KEY, or unset it"
        )
