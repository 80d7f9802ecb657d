"""Defines the `lockstep` command."""

import contextlib
import io
import logging
import os
import sys
from typing import Annotated

import typer

from lockstep.base.errors import LockstepError, one_line
from lockstep.cli.audit import audit
from lockstep.cli.batch import batch
from lockstep.cli.bench import bench
from lockstep.cli.chat import chat
from lockstep.cli.evaluate import CONTEXT_SETTINGS, evaluate
from lockstep.cli.generate import generate
from lockstep.cli.models import models
from lockstep.cli.perplexity import perplexity
from lockstep.cli.serve import serve
from lockstep.cli.status import Status
from lockstep.cli.verify import verify
from lockstep.cli.vllm_flags import ServeCommand

# The help is plain, since rich's tables cut long flags short.
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (generate, chat, serve, batch, verify, audit, bench, perplexity):
    app.command(cls=ServeCommand if _command is serve else None)(_command)
app.command("eval", context_settings=CONTEXT_SETTINGS)(evaluate)
app.add_typer(models, name="models")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print("lockstep", version("lockstep-llm"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """A fast LLM inference engine that gives the same bits in any batch, on any CPU."""


def main() -> None:
    # NumPy would start a pool of threads that spin beside ours, and Lockstep uses no BLAS.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    logging.getLogger("lockstep").addHandler(handler)
    if sys.stdout is None:
        sys.exit("error: standard output is closed")
    if sys.stdin is None:  # it is closed, which counts as empty
        sys.stdin = io.TextIOWrapper(io.BufferedReader(io.BytesIO()))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for terminals that lack a character
    try:
        app(prog_name="lockstep")
    except LockstepError as error:
        typer.echo(f"error: {error}", err=True)
        sys.exit(Status.of(error))
    except OSError as error:  # such as a full disk behind standard output
        with contextlib.suppress(OSError):
            sys.stdout.close()  # or Python fails to flush it again on exit
        sys.exit(f"error: {one_line(error)}")
