"""Families at seeded random sizes, from both formats, against transformers."""

import random

import pytest

from support import oracle, tiny, tiny_gguf
from support.oracle import ROUNDING
from support.scoring import IDS, scores


def attention(rng):
    num_kv_heads, group = rng.randint(1, 3), rng.randint(1, 3)
    return {
        "hidden_size": num_kv_heads * group * 2 * rng.randint(3, 12),
        "intermediate_size": rng.randint(20, 90),
        "num_key_value_heads": num_kv_heads,
        "num_attention_heads": num_kv_heads * group,
    }


def layers(rng, key, needed, *others):
    kinds = [*needed, *rng.choices([*needed, *others], k=rng.randint(0, 2))]
    rng.shuffle(kinds)
    return {key: kinds, "num_hidden_layers": len(kinds)}


def experts(rng, key):
    sizes = {key: rng.randint(3, 12), "moe_intermediate_size": rng.randint(5, 70)}
    return sizes | {"num_experts_per_tok": rng.randint(1, 3)}


def ministral3(rng):
    rope = tiny.VARIANTS["ministral3"]["rope_parameters"]
    rope = rope | {"original_max_position_embeddings": rng.randint(10, 100)}
    rope["mscale_all_dim"] = rng.choice([0.5, 1.0])
    return attention(rng) | {"head_dim": 2 * rng.randint(3, 20), "rope_parameters": rope}


def olmo3(rng):
    kinds = layers(rng, "layer_types", ["sliding_attention", "full_attention"])
    return attention(rng) | kinds | {"sliding_window": rng.randint(2, 100)}


def muse_glimmer(rng):
    sizes = olmo3(rng) | {"head_dim": 2 * rng.randint(3, 20)}
    return sizes | {"layer_rope_theta": [1e4 * ("sliding" in x) for x in sizes["layer_types"]]}


def granite_hybrid(rng):
    sizes = attention(rng) | layers(rng, "layer_types", ["linear_attention", "full_attention"])
    return sizes | {
        "num_local_experts": rng.choice([0, 0, 3, 9]),
        "shared_intermediate_size": rng.randint(5, 70),
        "position_embedding_type": rng.choice(["rope", "nope"]),
        "mamba_n_heads": 2 * sizes["num_attention_heads"],
        "mamba_n_groups": rng.randint(1, 2),
        "mamba_expand": rng.randint(1, 3),
        "mamba_d_state": rng.randint(3, 40),
        "mamba_d_conv": rng.randint(2, 6),
        "mamba_conv_bias": rng.random() < 0.5,
        "mamba_proj_bias": rng.random() < 0.5,
    }


def nemotron_h(rng, mlp="mlp"):
    num_groups = rng.randint(1, 3)
    kinds = layers(rng, "layers_block_type", ["linear_attention", "full_attention", mlp])
    return (
        attention(rng)
        | kinds
        | {
            "head_dim": 2 * rng.randint(3, 20),
            "n_groups": num_groups,
            "mamba_num_heads": num_groups * rng.randint(1, 3),
            "mamba_head_dim": rng.randint(3, 40),
            "ssm_state_size": rng.randint(3, 40),
            "conv_kernel": rng.randint(2, 6),
            "mlp_bias": rng.random() < 0.5,
        }
    )


def nemotron_moe(rng):
    sizes = nemotron_h(rng, "moe") | experts(rng, "n_routed_experts")
    return sizes | {"moe_latent_size": rng.choice([None, rng.randint(5, 70)])}


def glm4_moe_lite(rng):
    count = rng.randint(1, 7)
    return (
        attention(rng)
        | experts(rng, "n_routed_experts")
        | {
            "num_attention_heads": count,
            "num_key_value_heads": count,
            "q_lora_rank": rng.choice([None, rng.randint(5, 70)]),
            "kv_lora_rank": rng.choice([512, rng.randint(5, 70)]),
            "qk_rope_head_dim": rng.choice([64, 2 * rng.randint(1, 9)]),
            "qk_nope_head_dim": rng.randint(3, 70),
            "v_head_dim": rng.randint(3, 70),
            "n_shared_experts": rng.randint(1, 2),
            "norm_topk_prob": rng.random() < 0.5,
        }
    )


def qwen4_exp(rng):
    sizes = attention(rng) | experts(rng, "num_experts")
    sizes |= layers(rng, "layer_types", ["linear_attention", "indexed_attention"])
    pool, length, per_length = rng.choice([2, 4, 8, 16]), rng.randint(2, 4), rng.randint(1, 3)
    return sizes | {
        "hc_count": rng.randint(2, 5),
        "hc_lowrank": rng.randint(3, 40),
        "indexer_n_heads": rng.randint(1, 9),
        "indexer_head_dim": rng.randint(20, 80),
        "indexer_compress_ratio": pool,
        "indexer_budget": pool * rng.randint(1, 6),
        "ple_layer_ids": [sizes["layer_types"].index("linear_attention") + 1],
        "ple_conv_kernel_size": rng.randint(2, 5),
        "ngram_size": length,
        "heads_per_ngram": per_length,
        "ple_embed_dim": (length - 1) * per_length * rng.randint(2, 20),
    }


SIZES = [ministral3, olmo3, muse_glimmer, granite_hybrid, nemotron_h, nemotron_moe]
SIZES += [glm4_moe_lite, qwen4_exp]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("draw", SIZES)
def test_any_sizes_match_transformers_from_both_formats(tmp_path, draw, seed):
    folder = tiny.save(draw.__name__.replace("_", "-"), tmp_path, draw(random.Random(seed)))
    theirs = oracle.load(folder)
    for model in (folder, tiny_gguf.save(folder, tmp_path / "model.gguf")):
        assert oracle.errors(theirs, IDS, scores(model)).max() < ROUNDING
