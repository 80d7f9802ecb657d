"""`lockstep bench` measures a model's speed on this machine, beside the machine's limits."""

import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Annotated, Any

import typer

from lockstep.base.errors import OptionError
from lockstep.base.options import EngineArguments, EngineOptions
from lockstep.base.progress import progress_bar
from lockstep.cli.options import ENGINE_FLAGS, Model, with_flags
from lockstep.engine.limits import MAX_RUNNING


@with_flags("engine", ENGINE_FLAGS)
def bench(
    model: Model,
    *,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="The length of the prefill.")] = 512,
    decode_tokens: Annotated[int, typer.Option(min=1, help="Tokens for each request.")] = 64,
    batch: Annotated[
        int, typer.Option(min=1, max=MAX_RUNNING, help="Requests in batched decode.")
    ] = 16,
    repeats: Annotated[int, typer.Option(min=1, help="Runs; the median is shown.")] = 3,
    engine: EngineArguments,
) -> None:
    """Measure a model's speed. It times prefill, decoding, a batch and this machine's limits."""
    from lockstep.tools.bench import Bench, GpuBench, Run, median_limits

    options = EngineOptions.parse(engine)
    if options.lora:
        raise OptionError("bench times the base model, so leave out --lora")
    subject = (Bench if options.device == "cpu" else GpuBench)(model, options)
    cpu = subject.backend if isinstance(subject, Bench) else None
    works: dict[str, Callable[[], Run]] = {
        "prefill": lambda: subject.prefill(prompt_tokens),
        "decode": lambda: subject.decode(1, decode_tokens),
        "batched_decode": lambda: subject.decode(batch, decode_tokens),
    }
    runs: dict[str, list[Run]] = {name: [] for name in works}
    samples = []
    with progress_bar("Measuring", repeats * len(works) + 1) as advance:
        subject.prefill(prompt_tokens)  # touches the buffers and the KV pages
        advance(1)
        for _ in range(repeats):
            for name, work in works.items():
                samples.append(subject.measure_limits())
                runs[name].append(work())
                advance(1)
    report = {
        "model": model,
        "fingerprint": subject.model.fingerprint,
        "isa": cpu.isa if cpu else None,
        "threads": cpu.num_threads if cpu else None,
        "multiplies": cpu.multiplies if cpu else subject.backend.kernels,
        "quantize": engine.get("quantize"),
        "activations": subject.backend.arithmetic.get("activations"),
        "prompt_tokens": prompt_tokens,
        "decode_tokens": decode_tokens,
        "batch": batch,
        "limits": asdict(median_limits(samples)),
        **{name: asdict(subject.summarize(runs[name], samples)) for name in works},
    }
    print(json.dumps(report) if as_json else _format(report), flush=True)


def _format(report: dict[str, Any]) -> str:
    def figure(value: float | None, scale: float, unit: str) -> str:
        return "-" if value is None else f"{value * scale:.0f}{unit}"

    limits = report["limits"]
    lines = [
        f"{report['model']}: {report['multiplies']}, {report['isa']}, {report['threads']} threads",
        f"This machine reads {figure(limits['bytes_per_second'], 1e-9, ' GB/s')} and multiplies at "
        f"{figure(limits['float_multiplies_per_second'], 2e-9, ' GFLOP/s')} in fp32, "
        f"{figure(limits['bfloat_multiplies_per_second'], 2e-9, ' GFLOP/s')} in bf16, "
        f"{figure(limits['integer_multiplies_per_second'], 2e-9, ' GOP/s')} in integers.",
    ]
    if report["isa"] is None:
        lines[0] = f"{report['model']}: {report['multiplies']}"
    lines += ["", f"{'':24}{'tokens/s':>10}{'of bandwidth':>15}{'of multiply rate':>19}"]
    labels = {
        "prefill": f"prefill, {report['prompt_tokens']} tokens",
        "decode": "decode, 1 request",
        "batched_decode": f"decode, {report['batch']} at once",
    }
    for name, label in labels.items():
        row = report[name]
        lines.append(
            f"{label:24}{row['tokens_per_second']:10.1f}"
            f"{figure(row['share_of_bandwidth'], 100, '%'):>15}"
            f"{figure(row['share_of_multiply_rate'], 100, '%'):>19}"
        )
    return "\n".join(lines)
