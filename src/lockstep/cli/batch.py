"""`lockstep batch` answers a file of requests."""

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lockstep.base.errors import IncompleteError, LockstepError
from lockstep.cli.options import ENGINE_FLAGS, Flag, Model, with_flags
from lockstep.cli.output import note
from lockstep.cli.server_flags import LINE_LIMIT_FLAGS, SERVER_FLAGS

if TYPE_CHECKING:
    from lockstep.tools.batch.lines import Problem

BATCH_FLAGS = {
    "default_seed": Flag(
        int, "S", "A line with no seed gets one from this and its custom_id. Default: 0.", "--seed"
    ),
    "served_model_name": Flag(str, "NAME", "What the lines call the model. Default: MODEL."),
    "step_timeout": SERVER_FLAGS["step_timeout"],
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
    from lockstep.integrations.ray.data import run_on_ray
    from lockstep.tools.batch.running import run_batch, run_here

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    run = run_on_ray if "ray" in batch else run_here
    summary = run_batch(model, source, target, batch | limits | engine, run)
    if (first := summary.first_error) is not None and summary.num_errors == summary.num_records:
        raise LockstepError(f"there is no output, since every line failed, {_describe(first)}")
    text = f"{summary.num_records} record{'' if summary.num_records == 1 else 's'} in {target}"
    if summary.num_earlier:
        text += f", {summary.num_earlier} of them from before"
    if summary.num_cut_short:
        text += f"; {summary.num_cut_short} cut short by the length limit"
    if first is not None:
        raise IncompleteError(f"{text}; {summary.num_errors} failed, {_describe(first)}")
    note(text)


def _describe(first: "Problem") -> str:
    text = f"the first on line {first.line}: {first.message!r}"
    if first.code == "model_not_found":
        text += "; give the lines' name as --served-model-name"
    return text
