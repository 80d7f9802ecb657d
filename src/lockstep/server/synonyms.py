"""What other engines and dialects call the fields of a request.

The names are those of transformers, TGI, Megatron, vLLM, SGLang, llama.cpp, Ollama, Anthropic and
Gemini. Case and punctuation do not count.
"""

from collections.abc import Sequence
from typing import NamedTuple

from lockstep.server.bodies import Unsupported


class Synonyms(NamedTuple):
    # In each pair, any of the second names means the first of the first names that a dialect has.
    groups: Sequence[tuple[str, str]]
    # Features that some dialects lack, each with the values that ask for nothing.
    features: Unsupported


def _same(names: str) -> tuple[str, str]:
    return names, names


OPTIONS = Synonyms(
    [
        _same(
            "max_tokens max_output_tokens max_new_tokens tokens_to_generate max_completion_tokens "
            "max_length max_tokens_to_sample num_predict n_predict max_gen_len max_gen_toks "
            "max_len"
        ),
        _same("min_tokens min_new_tokens min_length"),
        _same("stop stop_sequences stop_strings stop_words stop_str until antiprompt"),
        _same("stop_token_ids stop_token eos_token_id"),
        _same("include_stop_str_in_output no_stop_trim"),
        _same("repetition_penalty repeat_penalty rep_pen rep_penalty"),
        _same("typical_p typical typ_p"),
        _same("seed random_seed sampling_seed"),
        _same("n num_return_sequences candidate_count"),
        _same("beam_width num_beams beam_size"),
        _same("logit_bias sequence_bias suppress_tokens bad_words_ids"),
        _same("top_logprobs top_n_tokens logprobs n_probs top_logprobs_num"),
        _same("prompt_logprobs decoder_input_details"),
        _same("echo return_full_text"),
        _same("add_special_tokens add_special"),
        _same("truncation truncate truncate_prompt_tokens max_tokens_per_doc"),
        _same("stream streaming"),
        _same("reasoning_effort think thinking thinking_budget"),
        ("temperature", "temp do_sample"),
        ("include details logprobs", "logprobs details return_logprob output_scores"),
        ("structured_outputs", "grammar ebnf regex guided_decoding"),
        (
            "response_format text.format output_config.format json_schema grammar",
            "response_format json_schema format schema response_schema response_mime_type "
            "output_format guided_json structured_outputs",
        ),
        ("regex grammar", "regex guided_regex guided_choice guided_grammar"),
        ("chat_template_kwargs", "enable_thinking"),
        ("input", "messages contents"),
        (
            "lora adapter_id model",
            "lora lora_name lora_path lora_request lora_adapter adapter adapter_id adapter_name",
        ),
        ("prompt_name", "input_type task task_type instruction"),
        ("dimensions", "output_dimension output_dimensionality"),
        (
            "instructions messages prompt inputs prompts",
            "instructions system system_prompt system_instruction system_message",
        ),
    ],
    {
        **dict.fromkeys(["n", "num_return_sequences", "best_of", "beam_width", "num_beams"], (1,)),
        **dict.fromkeys(["length_penalty", "guidance_scale", "tfs_z", "typical_p"], (1,)),
        **dict.fromkeys(["repetition_penalty", "encoder_repetition_penalty"], (1,)),
        **dict.fromkeys(["repeat_penalty", "rep_pen", "rep_penalty", "typical", "typ_p"], (1,)),
        **dict.fromkeys(["num_predict", "n_predict"], (-1,)),
        "top_n_sigma": (-1, 0),
        "logprobs_mode": ("raw",),
        **dict.fromkeys(["presence_penalty", "frequency_penalty", "no_repeat_ngram_size"], (0,)),
        **dict.fromkeys(["min_p", "top_a", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"], (0,)),
        **dict.fromkeys(["mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"], (0,)),
        **dict.fromkeys(["min_tokens", "min_new_tokens", "min_length"], (0,)),
        **dict.fromkeys(["stream", "echo", "return_full_text", "logprobs", "details"], (False,)),
        **dict.fromkeys(["ignore_eos", "truncate", "use_beam_search", "streaming"], (False,)),
        **dict.fromkeys(["stop", "stop_sequences", "stop_strings", "stop_token_ids"], ()),
        **dict.fromkeys(["logit_bias", "bad_words", "bad_words_ids", "force_words_ids"], ()),
        **dict.fromkeys(["response_format", "grammar", "json_schema", "tools", "images"], ()),
        **dict.fromkeys(["image_data", "multi_modal_data", "lora", "adapter_id", "normalize"], ()),
    },
)
TOOLS = Synonyms([("parameters", "input_schema schema json_schema params arguments")], {})
TOOL_TYPES = {"func": "function", "tool": "function", "functioncall": "function"}
MESSAGES = Synonyms([("tool_call_id", "tool_use_id call_id")], {"images": ()})
ITEMS = Synonyms([("call_id", "tool_call_id tool_use_id")], {"images": (), "tool_calls": ()})

# Objects in which others put their options.
WRAPPERS = (
    "parameters",
    "params",
    "options",
    "generationconfig",
    "samplingparams",
    "extrabody",
    "config",
    "generationkwargs",
    "genkwargs",
    "modelkwargs",
    "inferenceconfig",
)
# Real words, which are not typos although they are one letter from a field.
UNRELATED = ("context", "data", "mode", "models", "rate", "score", "speed", "step", "test")
