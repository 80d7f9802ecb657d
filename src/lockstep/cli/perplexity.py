"""`lockstep perplexity` scores a text file."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from lockstep.base.errors import RequestError
from lockstep.base.text_files import read_text_file
from lockstep.cli.options import ENGINE_FLAGS, Model, open_llm, with_flags

MAX_FILE_BYTES = 16 << 20  # it is tokenised whole, which takes over 100 times its size


@with_flags("engine", ENGINE_FLAGS)
def perplexity(
    model: Model,
    file: Annotated[Path, typer.Argument(help="A text file; - is standard input.")],
    *,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    engine: dict[str, Any],
) -> None:
    """Measure a text's perplexity, in windows of the context. --max-context shortens them."""
    from lockstep.tools.perplexity import measure_perplexity

    path = Path("/dev/stdin") if str(file) == "-" else file
    if not (text := read_text_file(path, MAX_FILE_BYTES, RequestError)):
        raise RequestError(f"{path} is empty")
    with open_llm(model, engine) as llm:
        found = measure_perplexity(llm, text)
    if as_json:
        print(json.dumps(found._asdict()))
    else:
        print(
            f"perplexity {found.perplexity:.4f} over {found.num_tokens} tokens, "
            f"in windows of up to {found.context} ({found.fingerprint})"
        )
