"""`lockstep batch` answers a file of requests, or a prompt for each row of a table."""

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lockstep.base.errors import IncompleteError, LockstepError, OptionError
from lockstep.base.options import EngineOptions
from lockstep.base.text_files import read_text_file
from lockstep.cli.options import (
    ENGINE_FLAGS,
    SAMPLING_FLAGS,
    Flag,
    Model,
    sampling_arguments,
    with_flags,
)
from lockstep.cli.output import note
from lockstep.cli.server_flags import LINE_LIMIT_FLAGS, SERVER_FLAGS

if TYPE_CHECKING:
    from lockstep.tools.batch.lines import Problem
    from lockstep.tools.batch.tables.question import Question

BATCH_FLAGS = {
    "default_seed": Flag(
        int, "S", "A line with no seed gets one from this and its custom_id. Default: 0.", "--seed"
    ),
    "served_model_name": Flag(
        list[str], "NAME", "What the lines call the model. May be repeated. Default: MODEL."
    ),
    "step_timeout": SERVER_FLAGS["step_timeout"],
    "ray": Flag(str, "ADDRESS", "Run on Ray Data: HOST:PORT, auto or local."),
    "replicas": SERVER_FLAGS["replicas"],
}
TABLE_FLAGS = {
    "prompt": Flag(str, "TEMPLATE", "IN is a table. Ask this of each row; {column} is its cell."),
    "system": Flag(str, "TEXT", "A system message."),
    "json_schema": Flag(str, "SCHEMA", "The form of each answer: a file, or the JSON itself."),
    "answer_column": Flag(str, "NAME", "The new column. Default: answer."),
    **{name: flag for name, flag in SAMPLING_FLAGS.items() if name != "seed"},
}


@with_flags("engine", ENGINE_FLAGS)
@with_flags("limits", LINE_LIMIT_FLAGS)
@with_flags("table", TABLE_FLAGS)
@with_flags("batch", BATCH_FLAGS)
def batch(
    model: Model,
    source: Annotated[
        Path,
        typer.Argument(
            metavar="IN", help="A request on each line, or a table: CSV, JSONL or Parquet."
        ),
    ],
    target: Annotated[
        Path, typer.Argument(metavar="OUT", help="If it has been begun, it is continued.")
    ],
    *,
    batch: dict[str, Any],
    table: dict[str, Any],
    limits: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Answer requests in OpenAI's batch format, or a table. Run it again to go on after a stop."""
    from lockstep.integrations.ray.data import run_on_ray
    from lockstep.tools.batch.running import run_batch, run_here
    from lockstep.tools.batch.tables.running import records_beside, run_table

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    run, flags = run_on_ray if "ray" in batch else run_here, batch | limits | engine
    if "prompt" in table:
        column = table.pop("answer_column", "answer")
        lora = EngineOptions.parse({"lora": engine.get("lora")}).sole_lora
        summary = run_table(model, source, target, _question(lora, **table), flags, run, column)
        unit, rest = "row", f"; {records_beside(target)} has each error"
    elif table:
        name = next(iter(table))
        flag = TABLE_FLAGS[name].spelling or "--" + name.replace("_", "-")
        raise OptionError(f"{flag} is for a table, and needs --prompt")
    else:
        summary, unit, rest = run_batch(model, source, target, flags, run), "record", ""
    if (first := summary.first_error) is not None and summary.num_errors == summary.num_records:
        raise LockstepError(f"there is no output, since every line failed, {_describe(first)}")
    text = f"{summary.num_records} {unit}{'' if summary.num_records == 1 else 's'} in {target}"
    if summary.num_earlier:
        text += f", {summary.num_earlier} of them from before"
    if summary.num_cut_short:
        text += f"; {summary.num_cut_short} cut short by the length limit"
    if first is not None:
        raise IncompleteError(f"{text}; {summary.num_errors} failed, {_describe(first)}{rest}")
    note(text)


def _question(
    lora: str | None, prompt: str, system: str | None = None, **options: Any
) -> "Question":
    from lockstep.text.grammars.grammar import MAX_GIVEN_CHARS
    from lockstep.tools.batch.tables.question import Question

    schema = options.get("json_schema")
    if schema is not None and not schema.lstrip().startswith("{"):
        options["json_schema"] = read_text_file(Path(schema), MAX_GIVEN_CHARS, OptionError)
    return Question(prompt, system, sampling_arguments(options), lora)


def _describe(first: "Problem") -> str:
    text = f"the first on line {first.line}: {first.message!r}"
    if first.code == "model_not_found":
        text += "; give the lines' name as --served-model-name, or an adapter's with --lora"
    return text
