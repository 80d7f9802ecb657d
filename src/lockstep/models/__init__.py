"""Model families as data. Each turns a config into a spec; one forward pass serves them all."""

import re

from lockstep.base.checks import shown
from lockstep.base.errors import ModelError
from lockstep.checkpoint.config import Config
from lockstep.models import gemma3, gpt2, gpt_neox, gpt_oss, imagegpt, llama, mistral, phi3, qwen
from lockstep.models.settings import check_common
from lockstep.models.spec import ModelSpec

_NAME = re.compile(r"[\w -]{1,64}")
_FAMILIES = {
    "gemma3": gemma3.describe_beside_vision,
    "gemma3_text": gemma3.describe,
    "gpt2": gpt2.describe,
    "gpt_neox": gpt_neox.describe,
    "gpt_oss": gpt_oss.describe,
    "imagegpt": imagegpt.describe,
    "llama": llama.describe,
    "mistral": mistral.describe,
    "phi3": phi3.describe,
    "qwen2": qwen.describe_qwen2,
    "qwen3": qwen.describe_qwen3,
    "qwen3_moe": qwen.describe_qwen3_moe,
}


def describe(config: Config) -> ModelSpec:
    family = config.choice("model_type", _FAMILIES)
    check_common(config)
    if "quantization_config" in config:
        method = config.section("quantization_config").values.get("quant_method", "another tool")
        if (family, method) != ("gpt_oss", "mxfp4"):
            tool = method if isinstance(method, str) and _NAME.fullmatch(method) else shown(method)
            raise ModelError(
                f"the weights are quantised with {tool}; "
                "Lockstep reads BF16, F16 and F32, and gpt-oss's MXFP4"
            )
    return _FAMILIES[family](config)
