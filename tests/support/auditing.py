"""Runs batches and audits with the engine on a thread, which is quick to start."""

import contextlib
import functools

import pytest

from lockstep.loading.starting import load_weights, start_here
from lockstep.tools.audit.running import run_audit
from lockstep.tools.batch import answering
from lockstep.tools.batch.running import run_batch
from support.batches import DATE
from support.serving import Puppet


@contextlib.contextmanager
def on_a_thread(script=()):
    """Yields the puppets of the engines that were started."""
    puppets = []

    def load(name, options):
        loaded = load_weights(name, options)
        puppets.append(Puppet(loaded.backend))
        puppets[-1].script = script
        return loaded._replace(backend=puppets[-1])

    def start(name, options, *_):
        return start_here(functools.partial(load, name), options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(answering, "start_in_worker", start)
        yield puppets


def batch(model, source, target, script=(), **flags):
    with on_a_thread(script):
        return run_batch(str(model), source, target, {"threads": 1, "date": DATE} | flags)


def audit(model, folder, script=(), **flags):
    """The findings for a folder's in.jsonl and out.jsonl."""
    files = folder / "in.jsonl", folder / "out.jsonl"
    with on_a_thread(script):
        return list(run_audit(str(model), *files, {"threads": 1} | flags))


def verdicts(findings):
    return [finding.verdict for finding in findings]
