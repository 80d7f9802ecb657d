"""transformers in fp32, which Lockstep is compared with."""

import functools
import importlib

import torch
import transformers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
PYTHIA = "EleutherAI/pythia-160m"
# On the tiny models with an fp32 KV cache, both sides differ in the order of their sums: about 1e-7
# for each of a few hundred operations on values near 10. A wrong detail makes 0.01 or more.
ROUNDING = 2e-4


def load(model):
    options = {"experts_implementation": "eager"}  # the others need round sizes
    config = transformers.AutoConfig.from_pretrained(model)
    if hasattr(config, "quantization_config"):
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    loader = transformers.AutoModelForCausalLM
    if config.model_type == "imagegpt":
        loader = transformers.ImageGPTForCausalImageModeling
    if config.model_type == "muse_glimmer":
        loader = transformers.MuseGlimmerForConditionalGeneration
    if config.model_type.startswith("qwen4"):
        _break_ties_by_position(config.model_type.removesuffix("_text"))
    return loader.from_pretrained(model, dtype=torch.float32, **options).float().eval()


@functools.cache
def _break_ties_by_position(family):
    """An indexer's scores often tie at zero, and `topk` may keep any of those."""
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    module.select_topk_indices = functools.partial(module.select_topk_indices, deterministic=True)


@torch.no_grad()
def logprobs(model, ids):
    """Row i is the distribution of token i + 1, as it is when the text ends at token i."""
    rows = model(torch.tensor([ids]), use_cache=False).logits[0].double().log_softmax(-1)
    rope = getattr(model.config, "rope_parameters", None) or {}
    rope = rope.get("full_attention", rope)
    short = rope.get("original_max_position_embeddings")
    if rope.get("rope_type") == "longrope" and len(ids) > short:
        rows[:short] = logprobs(model, ids[:short])
    return rows


def scores(model, ids):
    """The logprob of each token but the first."""
    return logprobs(model, ids)[range(len(ids) - 1), ids[1:]]


def errors(model, ids, our_logprobs):
    """How far off each of the last tokens' logprobs is."""
    theirs = scores(model, ids)[-len(our_logprobs) :]
    return (theirs - torch.tensor(our_logprobs, dtype=torch.float64)).abs()


@torch.no_grad()
def beams(model, prompt, width, max_tokens, length_penalty, stop_ids):
    """(ids, score) for each beam, best first."""
    config = transformers.GenerationConfig(
        num_beams=width,
        num_return_sequences=width,
        max_new_tokens=max_tokens,
        length_penalty=length_penalty,
        eos_token_id=stop_ids,
        pad_token_id=stop_ids[0],
        do_sample=False,
        output_scores=True,
        return_dict_in_generate=True,
    )
    ids = torch.tensor([prompt])
    output = model.generate(ids, config, attention_mask=torch.ones_like(ids))
    results = []
    for row, score in zip(output.sequences.tolist(), output.sequences_scores.tolist(), strict=True):
        answer = row[len(prompt) :]
        end = next((i + 1 for i, id in enumerate(answer) if id in stop_ids), len(answer))
        results.append((answer[:end], score))
    return results
