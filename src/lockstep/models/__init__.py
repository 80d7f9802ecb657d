"""Model families as data. Each turns a config into a spec; one forward pass serves them all."""

from lockstep.checkpoint.config import Config
from lockstep.errors import ModelError
from lockstep.models import gpt2, gpt_neox, llama
from lockstep.models.spec import ModelSpec

_FAMILIES = {"llama": llama.describe, "gpt2": gpt2.describe, "gpt_neox": gpt_neox.describe}


def describe(config: Config) -> ModelSpec:
    family = config.choice("model_type", _FAMILIES)
    if "quantization_config" in config:
        method = config.section("quantization_config").values.get("quant_method", "another tool")
        raise ModelError(
            f"the weights are quantised with {method}; Lockstep reads BF16, F16 and F32"
        )
    return _FAMILIES[family](config)
