"""Fetches a model ahead of its first start."""

from dataclasses import replace

from lockstep.base.disk_cache import DiskCache
from lockstep.base.options import EngineOptions
from lockstep.checkpoint.files import open_model
from lockstep.checkpoint.peft import read_modules
from lockstep.loading.blueprint import loading
from lockstep.loading.model import load
from lockstep.loading.sources import read_source


def pull_model(name: str, options: EngineOptions) -> str | None:
    """Returns the commit. Unless it is to be quantised, the model need not fit this machine."""
    options = replace(options, generation_config=False)  # whoever starts it decides about that
    if options.quantize:
        return load(name, options)[0].commit
    with loading(name):
        files = open_model(name, options.revision, DiskCache())
        if files.is_adapter:
            next(read_modules(files))
        else:
            read_source(files, options, lambda *_: None, None)
        files.remember()
    return files.commit
