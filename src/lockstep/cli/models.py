"""`lockstep models` lists, downloads and removes models, with their quantised weights."""

import json
from dataclasses import replace
from typing import Annotated, Any

import typer

from lockstep.base.sizes import format_size
from lockstep.cli.options import ENGINE_FLAGS, Model, with_flags
from lockstep.cli.output import note

models = typer.Typer(no_args_is_help=True, help="List, download and remove models.")


@models.command("list")
def list_models(
    as_json: Annotated[bool, typer.Option("--json", help="Print the list as JSON.")] = False,
) -> None:
    """Show each model's disk space. That is its download and its quantised weights."""
    from lockstep.checkpoint.local_models import local_models

    found = local_models()
    rows = [(x.name, x.downloaded_bytes, x.cached_bytes) for x in found if x.name]
    if as_json:
        keys = "model", "downloaded_bytes", "quantized_bytes"
        print(json.dumps([dict(zip(keys, row, strict=True)) for row in rows]))
        return
    lines = [(name, *(format_size(x) if x else "-" for x in sizes)) for name, *sizes in rows]
    for name, downloaded, quantized in [("MODEL", "DOWNLOADED", "QUANTISED"), *lines]:
        print(f"{downloaded:>10}  {quantized:>10}  {name}")
    if (rest := sum(x.cached_bytes for x in found if x.name is None)) >= 1 << 20:
        note(f"The disk cache also holds {format_size(rest)} that belong to no one model.")


@models.command()
@with_flags("engine", {name: ENGINE_FLAGS[name] for name in ("revision", "quantize")})
def pull(model: Model, *, engine: Any) -> None:
    """Download what a model needs to start offline. With --quantize, quantise it too."""
    from lockstep.base.options import EngineOptions
    from lockstep.loading.pulling import pull_model

    commit = pull_model(model, EngineOptions.parse(engine))
    note(f"{model} is ready" + (f", at {commit}" if commit else ""))


@models.command()
def rm(
    names: Annotated[list[str], typer.Argument(metavar="MODEL...", help="As `list` names them.")],
    keeps_download: Annotated[
        bool, typer.Option("--keep-download", help="Remove only the quantised weights.")
    ] = False,
) -> None:
    """Remove a model's download and quantised weights. Your own folders and files always stay."""
    from lockstep.checkpoint.local_models import find_local_model

    for model in [find_local_model(name) for name in dict.fromkeys(names)]:
        doomed = replace(model, download=None) if keeps_download else model
        size = doomed.downloaded_bytes + doomed.cached_bytes
        doomed.remove()
        note(f"removed {format_size(size)} of {model.name}")
