"""What the GPU refuses by the config alone."""

import pytest

from lockstep import ModelError
from lockstep.backends.cuda.limits import check_supported
from lockstep.base.options import EngineOptions
from lockstep.checkpoint.config import Config
from lockstep.models.family import build_graph
from support import tiny


def check(variant, **changes):
    values = {"vocab_size": 100, "num_hidden_layers": 2} | tiny.VARIANTS[variant] | changes
    check_supported(build_graph(Config("config.json", values)), EngineOptions())


def test_latent_attention_may_have_its_published_size():
    check("glm4-moe-lite", kv_lora_rank=512, qk_rope_head_dim=64)


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("glm4-moe-lite", {"kv_lora_rank": 513, "qk_rope_head_dim": 64}, "head size is 577"),
        ("qwen4", {"indexer_head_dim": 1024}, "head size is 1024"),
    ],
)
def test_what_the_kernels_cannot_run_is_refused(variant, changes, message):
    with pytest.raises(ModelError, match=message):
        check(variant, **changes)
