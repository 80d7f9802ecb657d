"""What the config and the options alone rule out, before torch or the weights are loaded."""

from importlib.util import find_spec

from lockstep.base.errors import ModelError, OptionError
from lockstep.base.options import EngineOptions
from lockstep.models.sharding import check_shardable
from lockstep.models.spec import ModelSpec

MAX_HEAD_SIZE = 256


def check_supported(spec: ModelSpec, options: EngineOptions) -> None:
    for package in ("torch", "triton"):
        if find_spec(package) is None:
            raise OptionError(
                f"device cuda needs {package}; install Lockstep with its [cuda] extra"
            )
    if options.quantize:
        raise OptionError(f"device cuda has no {options.quantize} weights, so leave out quantize")
    for name in ("activations", "isa"):
        if getattr(options, name):
            raise OptionError(f"{name} is for the CPU, so leave it out with device cuda")
    check_shardable(spec, options.tp)
    if spec.head_size > MAX_HEAD_SIZE:
        raise ModelError(
            f"the head size is {spec.head_size}; with device cuda the limit is {MAX_HEAD_SIZE}"
        )
