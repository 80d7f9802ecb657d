"""Reads a `quantization_config` for what the tensors' names and shapes leave open."""

from typing import NamedTuple

from lockstep.checkpoint.config import Config

_METHODS = "awq", "compressed-tensors", "fp8", "gptq", "modelopt", "modelopt_mixed", "mxfp4"
_DENSE_FORMATS = (
    *("dense", "float-quantized", "int-quantized", "naive-quantized", "pack-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"),
)


class Scheme(NamedTuple):
    method: str = ""
    block_sizes: tuple[int, ...] = ()  # of weights that share a scale, where the last may be short
    lowers_zeros: bool = False  # GPTQ's first format stores each zero point less one
    is_symmetric: bool = False  # GPTQ says so, whatever zero points it stores


NO_SCHEME = Scheme()


def read_scheme(config: Config) -> Scheme:
    """Refuses the other methods, and the settings that would give the tensors another meaning."""
    if "quantization_config" not in config:  # transformers then looks in the text model's settings
        config = config.section("text_config")
    if "quantization_config" not in config:
        return NO_SCHEME
    own = config.section("quantization_config")
    # Older versions of ModelOpt name only their algorithm.
    method = own.choice("quant_method", _METHODS, "modelopt" if "quant_algo" in own else None)
    sections = [own]
    if method == "compressed-tensors":
        own.choice("format", _DENSE_FORMATS, "dense")
        own.section("sparsity_config").require("format", "dense")
        own.section("transform_config").require("config_groups", None)
        groups = own.section("config_groups")
        sections = [groups.section(name).section("weights") for name in groups.values]
        for weights in sections:
            _require_4_or_8(weights, "num_bits")
    elif method == "awq":
        own.require("bits", 4)
        own.with_values(version=own.text("version", "gemm").lower()).require("version", "gemm")
        own.choice("backend", ["autoawq", "auto"], "autoawq")
    elif method == "gptq":
        _require_4_or_8(own, "bits")
        own.require("is_marlin_format", False)
    key = "checkpoint_format" if "checkpoint_format" in own else "format"
    lowers_zeros = method == "gptq" and own.choice(key, ["gptq", "gptq_v2"], "gptq") == "gptq"
    block_sizes = tuple(size for x in sections for size in _block_sizes(x))
    return Scheme(method, block_sizes, lowers_zeros, method == "gptq" and own.flag("sym", True))


def _require_4_or_8(settings: Config, key: str) -> None:
    if key in settings:
        settings.with_values(**{key: str(settings.size(key))}).choice(key, ["4", "8"])


def _block_sizes(settings: Config) -> list[int]:
    keys = "weight_block_size", "block_structure"
    sizes = [size for key in keys for size in settings.array(key, int, [])]
    if settings.values.get("group_size", -1) != -1:  # which stands for a whole row
        sizes.append(settings.size("group_size"))
    return [size for size in sizes if size > 0]
