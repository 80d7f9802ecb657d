"""Published weights against transformers in fp32."""

import copy

import gguf
import pytest
import torch
import transformers

from lockstep import LLM, SamplingParams
from lockstep.base.options import EngineOptions
from lockstep.loading.model import load
from support import effort, oracle
from support.bits import bits
from support.tiny import PROSE

# The project's bound on the mean error with fp32 activations and the default KV type.
MEAN_ERROR = 0.003
# Two tokens this close may swap. An fp16 KV cache moves one logprob by up to 0.01, and both move.
NEAR_TIE = 0.02
PROMPTS = [PROSE[:90], "def fibonacci(n):\n", "Q: What is the capital of France?\nA:"]


@pytest.fixture(
    scope="module", params=[oracle.SMOLLM, oracle.GPT2, *effort.count([], [oracle.PYTHIA])]
)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def ours(name):
    with LLM(name, activations="f32") as llm:
        yield llm


@pytest.fixture(scope="module")
def theirs(name):
    return oracle.load(name)


@pytest.fixture(scope="module")
def tokenizer(name):
    return transformers.AutoTokenizer.from_pretrained(name)


@pytest.fixture(scope="module")
def ids(ours):
    return ours.tokenize(PROSE)[:501]


@pytest.fixture(scope="module")
def errors_of(theirs, ids):
    """How far off the logprob of each id but the first is."""
    expected = oracle.scores(theirs, ids)
    return lambda logprobs: (expected - torch.as_tensor(logprobs, dtype=torch.float64)).abs()


def test_logprobs_of_500_tokens_of_prose(ours, ids, errors_of):
    errors = errors_of(ours.score(ids)[0].logprobs[1:])
    print(f"mean {errors.mean():.5f}, largest {errors.max():.5f}")
    assert len(errors) == 500
    assert errors.mean() < MEAN_ERROR


def test_the_default_is_nearer_to_fp32_than_transformers_in_bf16():
    with LLM(oracle.SMOLLM) as llm:
        ids = llm.tokenize(PROSE)[:129]
        ours = llm.score(ids)[0].logprobs[1:]
    exact = oracle.load(oracle.SMOLLM)
    narrow = transformers.AutoModelForCausalLM.from_pretrained(oracle.SMOLLM, dtype=torch.bfloat16)
    theirs = oracle.scores(narrow, ids)
    assert oracle.errors(exact, ids, ours).mean() < oracle.errors(exact, ids, theirs).mean()


def test_greedy_tokens_are_the_oracles_best_but_for_near_ties(ours, theirs, tokenizer):
    for answer in ours.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=48)):
        ids = answer.prompt_token_ids + answer.token_ids
        rows = oracle.logprobs(theirs, ids)[len(answer.prompt_token_ids) - 1 : -1]
        shortfalls = rows.max(-1).values - rows[range(len(rows)), answer.token_ids]
        assert shortfalls.max() < NEAR_TIE
        assert answer.text == tokenizer.decode(answer.token_ids, skip_special_tokens=True)


@pytest.mark.parametrize("length_penalty", [0.0, 1.0, 2.0])
def test_beams_agree_but_for_near_ties(ours, theirs, tokenizer, length_penalty):
    # A full stop ends some beams early.
    stop_ids = [tokenizer.eos_token_id, *tokenizer.encode(".")]
    prompt = ours.tokenize("The ferry left the harbour, and the passengers")
    expected = oracle.beams(theirs, prompt, 4, 12, length_penalty, stop_ids)
    beams = ours.beam_search(
        prompt, 4, max_tokens=12, length_penalty=length_penalty, stop_token_ids=stop_ids
    )
    assert [beam.score for beam in beams] == pytest.approx([s for _, s in expected], abs=NEAR_TIE)
    for beam in beams:
        assert beam.token_ids in [
            ids for ids, score in expected if abs(score - beam.score) < NEAR_TIE
        ]


def test_text_has_the_same_ids_and_comes_back(ours, tokenizer):
    text = PROSE + "  naïve\tcafé 🐔 你好<|endoftext|>\r\n        x"
    assert ours.tokenize(text) == tokenizer.encode(text)
    assert ours.detokenize(ours.tokenize(text)) == text


def test_a_template_sees_the_same_named_tokens(name, tokenizer, tmp_path):
    template = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"
    (tmp_path / "template").write_text(template)
    messages = [{"role": "user", "content": "Hi"}]
    with LLM(name, chat_template=tmp_path / "template") as llm:
        expected = tokenizer.apply_chat_template(messages, chat_template=template)["input_ids"]
        assert llm.tokenize_chat(messages) == expected


def test_scoring_an_answer_gives_the_bits_of_generating_it(ours):
    params = SamplingParams(max_tokens=40, seed=1, logprobs=2, ignore_eos=True)
    answer = ours.generate(PROMPTS, params)[0]
    (scores,) = ours.score(answer.prompt_token_ids + answer.token_ids, logprobs=2)
    assert bits(scores.logprobs[-40:]) == bits(answer.logprobs)
    assert bits(scores.top_logprobs[-40:]) == bits(answer.top_logprobs)


def test_chat_prompts_have_the_same_ids():
    tokenizer = transformers.AutoTokenizer.from_pretrained(oracle.SMOLLM)
    conversations = [
        [{"role": "user", "content": "Hi"}],
        [
            {"role": "system", "content": "Answer in <b>French</b>. {{ 1 + 1 }}"},
            {"role": "user", "content": " é 🐔\n"},
            {"role": "assistant", "content": ""},
            {"role": "user", "content": "Go on."},
        ],
    ]
    with LLM(oracle.SMOLLM) as llm:
        for messages in conversations:
            expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
            assert llm.tokenize_chat(messages) == expected["input_ids"]
        question = [{"role": "user", "content": "What is the capital of France?"}]
        (answer,) = llm.chat(question, SamplingParams(temperature=0, max_tokens=60))
    assert "Paris" in answer.text
    assert answer.finish_reason == "stop"
    assert answer.token_ids[-1] == tokenizer.eos_token_id


def as_q4_0(model):
    """A copy with llama.cpp's rounding of the weights alone, and its bytes."""
    model, num_bytes = copy.deepcopy(model), 0
    for name, weight in model.named_parameters():
        if weight.ndim == 2 and "wpe" not in name:
            # llama.cpp gives the head Q6_K, or else Q8_0. This has the better's error, and the
            # smaller's size.
            is_head = weight is model.get_output_embeddings().weight
            kind = gguf.GGMLQuantizationType["Q8_0" if is_head else "Q4_0"]
            rows = weight.data.T if ".c_" in name else weight.data
            rounded = gguf.dequantize(gguf.quantize(rows.contiguous().numpy(), kind), kind)
            rows.copy_(torch.from_numpy(rounded))
            num_bytes += weight.numel() * (210 / 256 if is_head else 18 / 32)
        else:
            num_bytes += weight.numel() * 4
    return model, num_bytes


def test_q4_is_smaller_and_closer_than_q4_0(name, theirs, ids, errors_of):
    with LLM(name, quantize="q4") as llm:
        error = errors_of(llm.score(ids)[0].logprobs[1:]).mean()
    rounded, their_bytes = as_q4_0(theirs)
    their_error = errors_of(oracle.scores(rounded, ids)).mean()
    print(f"mean error {error:.3f}, and {their_error:.3f} with Q4_0")
    assert error < their_error
    assert load(name, EngineOptions(quantize="q4"))[1].weight_bytes < their_bytes
