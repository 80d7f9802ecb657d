"""`lockstep eval` runs lm-evaluation-harness with the engine in the same process."""

import json
import sys
from importlib.util import find_spec
from typing import Any

import typer

from lockstep.base.errors import LockstepError, OptionError, one_line
from lockstep.base.options import EngineOptions
from lockstep.cli.options import ENGINE_FLAGS, Model, with_flags

CONTEXT_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}


@with_flags("engine", ENGINE_FLAGS)
def evaluate(context: typer.Context, model: Model, *, engine: Any) -> None:
    """Run lm-evaluation-harness on a model. --tasks and all other flags go to it."""
    if model.startswith("-"):
        raise OptionError("name the model first, as in `lockstep eval MODEL --tasks TASKS`")
    if {flag.partition("=")[0] for flag in context.args} & {"--model", "-M"}:
        raise OptionError("--model is the harness's flag for other engines; leave it out")
    device = EngineOptions.parse(engine).device
    if find_spec("lm_eval") is None:
        raise LockstepError("lm-eval is not installed; install Lockstep with its [eval] extra")
    from lm_eval.__main__ import cli_evaluate

    import lockstep.integrations.lm_eval  # noqa: F401 - it registers the model

    arguments = json.dumps({"pretrained": model, **engine})
    sys.argv = ["lockstep eval", "run", "--model", "lockstep", "--model_args", arguments]
    sys.argv += ["--device", device, *context.args]  # which the results name
    try:
        cli_evaluate()
    except LockstepError:
        raise
    except ValueError as error:  # how the harness refuses a task or a flag
        raise OptionError(f"lm-eval: {one_line(error)}") from None
