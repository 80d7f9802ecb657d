"""What the clients ask: good requests in every dialect, and bad ones."""

import json
import random
from pathlib import Path
from typing import Any, NamedTuple

WORDS = (Path(__file__).parents[2] / "tests" / "data" / "prose.txt").read_text().split()
ZEROMQ = "ZeroMQ"  # in place of a path
# Each request has a new value in place of this, which changes no answer. Otherwise the server's
# caches would stop growing just because the questions repeat.
NONCE = "<nonce>"
ADAPTERS, PASSING_ADAPTERS = ("0", "1"), ("2", "3")  # those stay, and these come and go

_NUM_OPENINGS = 6  # so that prompts share prefixes
_PLACE = {
    "type": "object",
    "properties": {"town": {"type": "string", "maxLength": 8}, "tide": {"enum": ["high", "low"]}},
    "required": ["town", "tide"],
    "additionalProperties": False,
}

Json = dict[str, Any]


class Question(NamedTuple):
    kind: str
    method: str
    path: str
    body: Json

    def as_sent(self, salt: str, nonce: str) -> bytes:
        return json.dumps(self.body | {"cache_salt": salt}).replace(NONCE, nonce).encode()


def make_questions(count: int) -> list[Question]:
    """The kinds take turns, and are streamed every other time."""
    questions = []
    for number in range(count):
        turn, index = divmod(number, len(_KINDS))
        make = _KINDS[index]
        call = make(random.Random(number), is_streamed=turn % 2 == 1)
        questions.append(Question(make.__name__.lstrip("_"), *call))
    return questions


def _text(chance: random.Random) -> str:
    start = 20 * chance.randrange(_NUM_OPENINGS)
    opening = WORDS[start : start + chance.randrange(1, 40)]
    return " ".join(opening + chance.choices(WORDS, k=chance.randrange(8)))


def _messages(chance: random.Random) -> list[Json]:
    return [{"role": "user", "content": _text(chance)}]


def _length(chance: random.Random) -> int:
    """Admission leaves a spare page for each answer, so it takes long ones to cause preemption."""
    return chance.choice([1, 8, 24, 24, 64, 128])


def _sampling(chance: random.Random) -> Json:
    """In the words that OpenAI, TGI and the stream have in common."""
    warper = chance.choice([{"top_k": 1}, {"top_k": 20}, {"top_p": 0.8}, {"temperature": 1.2}])
    penalty = chance.choice([{}, {"repetition_penalty": 1.3}, {"frequency_penalty": 0.5}])
    return warper | penalty | {"seed": chance.randrange(2**32)}


def _completion(chance: random.Random, is_streamed: bool) -> tuple[str, str, Json]:
    body = {"prompt": _text(chance), "max_tokens": _length(chance), "stream": is_streamed}
    body |= {"n": chance.choice([1, 1, 3]), "logprobs": chance.choice([0, 5, 20])}
    body |= chance.choice([{}, {"echo": True}, {"echo": True, "max_tokens": 0}, {"stop": ["e t"]}])
    return "POST", "/v1/completions", body | _sampling(chance)


def _chat(chance: random.Random, is_streamed: bool) -> tuple[str, str, Json]:
    body = {"messages": _messages(chance), "max_tokens": _length(chance), "stream": is_streamed}
    body |= {"logprobs": True, "top_logprobs": chance.choice([0, 20])}
    return "POST", "/v1/chat/completions", body | _sampling(chance)


def _tools(chance: random.Random, is_streamed: bool) -> tuple[str, str, Json]:
    method, path, body = _chat(chance, is_streamed)
    body["tools"] = [{"type": "function", "function": {"name": "tides", "parameters": _PLACE}}]
    body |= {"tool_choice": chance.choice(["auto", "required", "required"]), "max_tokens": 64}
    return method, path, body


def _schema(chance: random.Random, is_streamed: bool) -> tuple[str, str, Json]:
    method, path, body = _chat(chance, is_streamed)
    schema = {"name": "place", "schema": _PLACE | {"title": NONCE}}
    return method, path, body | {"response_format": {"type": "json_schema", "json_schema": schema}}


def _responses(chance: random.Random, is_streamed: bool) -> tuple[str, str, Json]:
    body = {"input": _text(chance), "max_output_tokens": _length(chance), "stream": is_streamed}
    return "POST", "/v1/responses", body | {"top_logprobs": 1} | _sampling(chance)


def _anthropic(chance: random.Random, is_streamed: bool) -> tuple[str, str, Json]:
    body = {"messages": _messages(chance), "max_tokens": _length(chance), "stream": is_streamed}
    if chance.random() < 0.4:
        body |= {"tools": [{"name": "tides", "input_schema": _PLACE}], "max_tokens": 64}
        body |= {"tool_choice": {"type": "any"}}
    return "POST", "/v1/messages", body | _sampling(chance)


def _trainer(chance: random.Random, is_streamed: bool) -> tuple[str, str, Json]:
    method, path, body = _chat(chance, is_streamed)
    body |= {"model": chance.choice(ADAPTERS), "logprobs_mode": "processed"}
    return method, path, body | {"prompt_logprobs": 2, "return_token_ids": True}


def _tgi(chance: random.Random, is_streamed: bool) -> tuple[str, str, Json]:
    parameters = {"max_new_tokens": _length(chance), "details": True, "top_n_tokens": 2}
    parameters |= {"decoder_input_details": not is_streamed} | _sampling(chance)
    if chance.random() < 0.4:
        parameters["grammar"] = {"type": "regex", "value": "([a-z]{2,7} ){5,40}"}
    path = "/generate_stream" if is_streamed else "/generate"
    return "POST", path, {"inputs": _text(chance), "parameters": parameters}


def _megatron(chance: random.Random, is_streamed: bool) -> tuple[str, str, Json]:
    body = {"prompts": [_text(chance), _text(chance)], "tokens_to_generate": _length(chance) - 1}
    return "PUT", "/api", body | {"logprobs": True, "top_k": 9, "random_seed": 1}


def _beams(chance: random.Random, is_streamed: bool) -> tuple[str, str, Json]:
    body = {"prompts": [_text(chance)], "beam_width": chance.randint(2, 4)}
    return "PUT", "/api", body | {"tokens_to_generate": chance.choice([4, 20])}


def _frames(chance: random.Random, is_streamed: bool) -> tuple[str, str, Json]:
    params = {"max_tokens": _length(chance), "logprobs": 2, "n": chance.choice([1, 2])}
    body = {"prompt": chance.choice([_text, _messages])(chance), "params": params}
    params |= _sampling(chance)
    if chance.random() < 0.2:
        body |= {"params": {"max_tokens": 12}, "beam_width": 2}
    return "", ZEROMQ, body


_KINDS = [_completion, _chat, _tools, _schema, _responses, _anthropic, _trainer]
_KINDS += [_tgi, _megatron, _beams, _frames]


def _bad(method: str, path: str, body: Json | bytes, status: int) -> tuple[str, str, bytes, int]:
    return method, path, body if isinstance(body, bytes) else json.dumps(body).encode(), status


# Each with the status that it must get.
BAD_REQUESTS = [
    _bad("POST", "/v1/completions", b'{"prompt": "cut', 400),
    _bad("POST", "/v1/completions", b'{"prompt": "\xff"}', 400),
    _bad("POST", "/v1/completions", b'{"prompt": ' + b"[" * 5000, 400),
    _bad("POST", "/v1/completions", {"prompt": [10**9]}, 400),
    _bad("POST", "/v1/completions", {"prompt": "tide " * 10_000, "stream": True}, 400),
    _bad("POST", "/v1/completions", {"prompt": "a", "model": "another"}, 404),
    _bad("POST", "/v1/completions", {"prompt": "a", "guided_regex": "(["}, 400),
    _bad("POST", "/v1/completions", {"prompt": "a", "guided_json": {"$ref": "#/none"}}, 400),
    _bad("POST", "/v1/chat/completions", {"messages": [{"role": "user", "content": 5}]}, 400),
    _bad("POST", "/v1/responses", {"input": "a", "previous_response_id": "resp_0"}, 404),
    _bad("POST", "/v1/messages", {"messages": [{"role": "user", "content": 5}]}, 400),
    _bad("POST", "/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "/"}, 403),
    _bad("POST", "/generate", {"inputs": "a", "parameters": {"temperature": -1}}, 422),
    _bad("PUT", "/api", {"prompts": ["a"], "beam_width": 1000}, 400),
    _bad("PUT", "/generate", {}, 405),
    _bad("GET", "/nowhere", b"", 404),
]
