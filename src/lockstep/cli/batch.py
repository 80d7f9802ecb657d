"""`lockstep batch`: answers a file of requests."""

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lockstep.cli.options import ENGINE_FLAGS, Flag, Model, with_flags
from lockstep.cli.output import note
from lockstep.cli.server_flags import LINE_LIMIT_FLAGS, SERVER_FLAGS
from lockstep.errors import LockstepError

if TYPE_CHECKING:
    from lockstep.batch.running import Summary

BATCH_FLAGS = {
    "default_seed": Flag(
        int, "S", "A line with no seed gets one from this and its custom_id. Default: 0.", "--seed"
    ),
    "served_model_name": Flag(str, "NAME", "What the lines call the model. Default: MODEL."),
    **{name: SERVER_FLAGS[name] for name in ("expect_fingerprint", "step_timeout")},
    "ray": Flag(str, "ADDRESS", "Run on Ray Data: HOST:PORT, auto or local."),
    "replicas": SERVER_FLAGS["replicas"],
}


@with_flags("engine", ENGINE_FLAGS)
@with_flags("limits", LINE_LIMIT_FLAGS)
@with_flags("batch", BATCH_FLAGS)
def batch(
    model: Model,
    source: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="One request on each line.")],
    target: Annotated[
        Path, typer.Argument(metavar="OUT.jsonl", help="If it has been begun, it is continued.")
    ],
    *,
    batch: dict[str, Any],
    limits: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Answer a file of requests in OpenAI's batch format. Run it again to go on after a stop."""
    from lockstep.batch.running import run_batch, run_here
    from lockstep.integrations.ray.data import run_on_ray

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    run = run_on_ray if "ray" in batch else run_here
    summary = run_batch(model, source, target, batch | limits | engine, run)
    if 0 < summary.num_records == summary.num_errors:
        raise LockstepError(f"no line was answered: {_describe(summary, target)}")
    note(_describe(summary, target))


def _describe(summary: "Summary", target: Path) -> str:
    text = f"{summary.num_records} record{'s' * (summary.num_records != 1)} in {target}"
    if summary.num_earlier:
        text += f", {summary.num_earlier} of them from before"
    if (first := summary.first_error) is not None:
        text += f"; {summary.num_errors} failed, the first on line {first.line}: {first.message!r}"
        if first.code == "model_not_found":
            text += "; give the lines' name as --served-model-name, with a new output"
    return text
