"""`lockstep serve` runs the HTTP server."""

import functools
import gc
import importlib
import logging
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lockstep.base import heap
from lockstep.base.checks import shown
from lockstep.base.errors import OptionError
from lockstep.base.options import EngineOptions
from lockstep.cli.options import ENGINE_FLAGS, MODEL_HELP, with_flags
from lockstep.cli.server_flags import LIMIT_FLAGS, SERVER_FLAGS
from lockstep.cli.tgi_flags import TGI_FLAGS, apply_tgi_flags, naming_tgi_spellings
from lockstep.cli.vllm_flags import check_vllm_key

if TYPE_CHECKING:
    from lockstep.loading.starting import Started
    from lockstep.server.settings import ServerSettings
    from lockstep.server.starting import Ready

_SCRIPT_HELP = "In place of MODEL, replay the turns in this JSON file, to test a client."
# Python's default of 5 ms would be added to a step whenever a helper thread is busy.
_SWITCH_SECONDS = 0.0005
# More than the updates of a crowded round, which would otherwise be walked again and again.
_YOUNG_OBJECTS = 50_000


@with_flags("tgi", TGI_FLAGS)
@with_flags("engine", ENGINE_FLAGS)
@with_flags("limits", LIMIT_FLAGS)
@with_flags("server", SERVER_FLAGS)
def serve(
    model: Annotated[str | None, typer.Argument(help=MODEL_HELP, show_default=False)] = None,
    *,
    script: Annotated[str | None, typer.Option(metavar="FILE", help=_SCRIPT_HELP)] = None,
    server: dict[str, Any],
    limits: dict[str, Any],
    engine: dict[str, Any],
    tgi: dict[str, Any],
) -> None:
    """Serve a model over HTTP. It has OpenAI's, Anthropic's, TGI's and Megatron's APIs."""
    from lockstep.server.settings import key_from_environment
    from lockstep.server.starting import open_server, parse_options

    own = server | limits | engine | ({} if model is None else {"model": model})
    if "api_key" not in own and (key := key_from_environment()):
        own["api_key"] = key
    flags = apply_tgi_flags(own, tgi)
    check_vllm_key(flags.get("api_key"))
    model = flags.pop("model", None)
    if script is None and model is None:
        raise OptionError("name a model, as in `lockstep serve MODEL`, or a script with --script")
    if script is not None and model is not None:
        raise OptionError(f"--script takes the place of a model, so leave out {shown(model)}")
    if script is not None and flags.get("ray") is not None:
        raise OptionError("a script runs in the server's process, so leave out --ray")

    heap.limit_slack()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # process 1 would ignore it otherwise
    with naming_tgi_spellings(tgi):
        options, settings = parse_options(flags, model if script is None else "script")
        start = _model_starter(model, settings) if script is None else _script_starter(script)
        with open_server(start, options, settings) as ready:
            _run(ready)


def _model_starter(model: str, settings: "ServerSettings") -> "Callable[[EngineOptions], Started]":
    from lockstep.runtime.workers.starting import start_in_worker

    if address := settings.ray:
        from lockstep.integrations.ray.starting import start_on_ray

        return lambda x: start_on_ray(model, x, address, settings.replicas, settings.step_timeout)
    import_routes = functools.partial(importlib.import_module, "lockstep.server.app")
    return lambda x: start_in_worker(model, x, settings.step_timeout, meanwhile=import_routes)


def _script_starter(path: str) -> "Callable[[EngineOptions], Started]":
    from lockstep.loading.scripted import script_loader
    from lockstep.loading.starting import start_here

    return functools.partial(start_here, script_loader(Path(path)))


def _run(ready: "Ready") -> None:
    # uvicorn raises the signal again once it has drained. With this, that is a clean exit.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, ready.listener.handle_exit)
    _log_to_stderr()
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # or each full collection walks the tokenizer and every imported module
    gc.set_threshold(_YOUNG_OBJECTS)
    print(_banner(ready), file=sys.stderr, flush=True)
    ready.run()


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    log = logging.getLogger("lockstep.server")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False


def _banner(ready: "Ready") -> str:
    from importlib.metadata import version

    from lockstep.server.listener import is_loopback

    model, settings, url = ready.service.model, ready.service.settings, ready.url
    is_private = is_loopback(ready.sock.getsockname()[0])
    access = "to whoever reaches it, with no API key" if not is_private else "to this machine"
    facts = {
        "model": ", ".join(settings.served_names) + (f" at {model.commit}" if model.commit else ""),
        **ready.facts,
        "context": f"{model.max_context} tokens",
        "fingerprint": model.fingerprint,
        **({"adapters": ", ".join(model.adapters)} if model.adapters else {}),
        "grammars": f"llguidance {version('llguidance')}",
        **({"stream": ready.listener.stream.endpoint} if ready.listener.stream else {}),
        "playground": f"{url}/ui",
        **({"recording": f"in {settings.record}"} if settings.record else {}),
        "listening": f"{url}, open {'with the API key' if settings.api_key else access}",
    }
    return "\n".join(f"{name:12} {fact}" for name, fact in facts.items())
