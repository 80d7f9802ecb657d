"""Hands sampling options to the native sampler."""

from lockstep import _native
from lockstep.engine.request import Sampling


def native_options(sampling: Sampling) -> _native.SamplerOptions:
    options = _native.SamplerOptions()
    for name, value in vars(sampling).items():
        setattr(options, name, value)
    return options
