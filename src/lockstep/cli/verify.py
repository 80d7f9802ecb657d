"""`lockstep verify` tests the promise, on a model or on any OpenAI-style server."""

import contextlib
import os
import re
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from lockstep.base.errors import LockstepError, one_line
from lockstep.base.options import EngineArguments, EngineOptions
from lockstep.cli.options import ENGINE_FLAGS, with_flags
from lockstep.cli.status import Status
from lockstep.tools.verify import report
from lockstep.tools.verify.rows import Verification, overall

_STATUSES = {"same": Status.OK, "different": Status.DIFFERS, "failed": Status.INCOMPLETE}
_TARGET_HELP = "A model as for the other commands, or the URL of an OpenAI-style server."


@with_flags("engine", ENGINE_FLAGS)
def verify(
    target: Annotated[str, typer.Argument(metavar="MODEL|URL", help=_TARGET_HELP)],
    *,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="For a URL. Default: the first it lists.")
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="For a URL. Also read from LOCKSTEP_API_KEY.")
    ] = None,
    engine: EngineArguments,
) -> None:
    """Test that answers keep their bits. Exits with 3 if they differ."""
    is_url = target.lower().startswith(("http://", "https://"))
    if is_url and engine:
        flag = "--" + next(iter(engine)).replace("_", "-")
        raise typer.BadParameter(f"{flag} is for a model, and a server has its own options")
    if not is_url and re.fullmatch(r"[\w.-]+:\d+(/.*)?", target) and not Path(target).exists():
        raise typer.BadParameter("a URL starts with http:// or https://")
    if not is_url and (model or api_key):
        raise typer.BadParameter("--model and --api-key are for a URL")
    status = Status.ERROR
    try:
        with contextlib.ExitStack() as stack:
            if is_url:
                status = _run(_of_server(stack, target, model, api_key), as_json)
            else:
                status = _run(_of_model(target, engine), as_json)
    # An error may quote a server, whose text must not reach the terminal as it is.
    except (LockstepError, OSError) as error:
        typer.echo(report.printable(f"error: {one_line(error)}"), err=True)
        status = Status.of(error)
    except Exception:
        for line in traceback.format_exc().splitlines():
            typer.echo(report.printable(line), err=True)
    raise typer.Exit(status)


def _of_model(name: str, engine: EngineArguments) -> Verification:
    from lockstep.tools.verify.model.verification import ModelVerification

    return ModelVerification(name, EngineOptions.parse(engine))


def _of_server(
    stack: contextlib.ExitStack, url: str, model: str | None, api_key: str | None
) -> Verification:
    from lockstep.tools.verify.server.client import Client
    from lockstep.tools.verify.server.connection import Connection
    from lockstep.tools.verify.server.verification import ServerVerification

    key = api_key or os.environ.get("LOCKSTEP_API_KEY") or os.environ.get("API_KEY")
    connection = Connection(url, key)
    stack.callback(connection.close)
    return ServerVerification(Client(connection, model))


def _run(verification: Verification, as_json: bool) -> Status:
    if as_json:
        rows = list(verification.rows())
        print(report.as_json(verification.facts | verification.identity, rows), flush=True)
        return _STATUSES[overall(rows)]
    _print([*report.fact_lines(verification.facts), "", report.HEADING])
    rows = []
    for row in verification.rows():
        rows.append(row)
        _print(report.row_lines(row))
    _print(["", *report.fact_lines(verification.identity), report.summary(rows)])
    return _STATUSES[overall(rows)]


def _print(lines: Iterable[str]) -> None:
    print("\n".join(map(report.printable, lines)), flush=True)
