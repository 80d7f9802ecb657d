"""Fields that Lockstep does not read: those that were meant to count, and all others."""

import contextlib
import functools
import inspect
import json
import logging
import shutil
import typing
from pathlib import Path

import huggingface_hub
import lm_eval
import pytest
import text_generation.types
import yaml
from lm_eval.models.openai_completions import LocalChatCompletion, LocalCompletionsAPI
from openai.types import completion_create_params
from openai.types.chat import ChatCompletionMessageParam, ChatCompletionToolUnionParam
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import (
    ResponseInputItemParam,
    ToolParam,
    input_token_count_params,
    response_create_params,
)
from typing_extensions import get_type_hints, is_typeddict

from support.auditing import audit, batch, verdicts
from support.batches import CHAT, COMPLETIONS, RESPONSES, line, read, write
from support.serving import serve
from support.streams import ANY_PORT, bare

HELLO = {"role": "user", "content": "Hi"}
FUNCTION = {"type": "function", "name": "f"}
BODIES = {
    CHAT: {"messages": [HELLO], "max_tokens": 1},
    COMPLETIONS: {"prompt": "a", "max_tokens": 1},
    RESPONSES: {"input": "a", "max_output_tokens": 1},
    RESPONSES + "/input_tokens": {"input": "a"},
    "/generate": {"inputs": "a", "parameters": {"max_new_tokens": 1}},
    "/generate_stream": {"inputs": "a", "parameters": {"max_new_tokens": 1}},
    "/invocations": {"messages": [HELLO], "max_tokens": 1},
    "/chat_tokenize": {"messages": [HELLO]},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [5]},
    "PUT /api": {"prompts": ["a"], "tokens_to_generate": 1},
    "PUT /tokenize": {"prompts": ["a"]},
    "PUT /detokenize": {"seqs": [[5]]},
}


def ask(server, route, fields):
    method, _, path = route.rpartition(" ")
    return server.request(method or "POST", path, BODIES[route] | fields)


def chat_tool(**fields):
    return {"tools": [{"type": "function", "function": {"name": "f"}} | fields]}


@pytest.mark.parametrize(
    ("route", "fields", "right"),
    [
        (CHAT, {"max_new_tokens": 5}, "max_tokens"),
        (CHAT, {"stop_sequences": ["a"]}, "stop"),
        (CHAT, {"repeat_penalty": 1.2}, "repetition_penalty"),
        (CHAT, {"system": "Be brief."}, "messages"),
        (CHAT, {"respons_format": {"type": "json_object"}}, "response_format"),
        (CHAT, {"format": "json"}, "response_format"),
        (CHAT, {"maxTokens": 5}, "max_tokens"),
        (CHAT, {"max_new_token": 5}, "max_tokens"),
        (CHAT, {"repetion_penalty": 1.2}, "repetition_penalty"),
        (CHAT, {"sotp": "a"}, "stop"),
        (CHAT, {"do_sample": False}, "temperature"),
        (CHAT, {"options": {"num_predict": 5}}, "max_tokens"),
        (CHAT, {"extra_body": {"top_k": 5}}, "top_k"),
        (CHAT, {"include_usage": True}, "stream_options.include_usage"),
        (CHAT, {"stream_options": {"include_usag": True}}, "stream_options.include_usage"),
        (CHAT, {"messages": [HELLO | {"tool_call": [{}]}]}, "messages[0].tool_calls"),
        (CHAT, chat_tool(strict=True), "tools[0].function.strict"),
        (CHAT, chat_tool(type="funtion"), "function"),
        (CHAT, chat_tool(function={"paramters": {"a": 1}}), "tools[0].function.parameters"),
        (COMPLETIONS, {"n_predict": 5}, "max_tokens"),
        (COMPLETIONS, {"top_logprobs": 5}, "logprobs"),
        (COMPLETIONS, {"grammar": 'root ::= "a"'}, "structured_outputs"),
        (RESPONSES, {"tools": [FUNCTION | {"type": "funtion"}]}, "function"),
        (RESPONSES, {"tools": [FUNCTION | {"input_schema": {"a": 1}}]}, "tools[0].parameters"),
        (
            RESPONSES,
            {"tools": [{"type": "namespace", "name": "n", "tools": [FUNCTION | {"strikt": True}]}]},
            "tools[0].tools[0].strict",
        ),
        (RESPONSES, {"input": [HELLO | {"tool_call_id": "a"}]}, "input[0].call_id"),
        (RESPONSES, {"system": "Be brief."}, "instructions"),
        (RESPONSES, {"reasoning": {"efort": "x"}}, "reasoning.effort"),
        (RESPONSES + "/input_tokens", {"instruction": "Be brief."}, "instructions"),
        ("/generate", {"parameters": {"max_tokens": 5}}, "parameters.max_new_tokens"),
        ("/generate", {"temperature": 0.5}, "parameters.temperature"),
        ("/generate", {"parameters": {"cache_salt": "a"}}, "cache_salt"),
        ("/generate_stream", {"parameters": {"stop_sequences": ["a"]}}, "parameters.stop"),
        ("/invocations", {"max_new_tokens": 5}, "max_tokens"),
        ("/chat_tokenize", {"system": "Be brief."}, "messages"),
        ("/tokenize", {"add_special": False}, "add_special_tokens"),
        ("/tokenize", {"inputs": "a", "paramters": {"a": 1}}, "parameters"),
        ("/detokenize", {"modle": "a"}, "model"),
        ("PUT /api", {"max_tokens": 5}, "tokens_to_generate"),
        ("PUT /api", {"seed": 5}, "random_seed"),
        ("PUT /api", {"add_bos": True}, "add_BOS"),
        ("PUT /tokenize", {"is_continuaton": True}, "is_continuation"),
        ("PUT /detokenize", {"seq": [5]}, "seqs"),
    ],
)
def test_a_misnamed_field_is_refused_with_the_right_name(server, route, fields, right):
    response = ask(server, route, fields)
    assert f"`{right}`" in response.text
    is_tgi = route in ("/generate", "/chat_tokenize") or "inputs" in fields
    assert response.status_code == (200 if "stream" in route else 422 if is_tgi else 400)


@pytest.mark.parametrize(
    ("route", "name", "value", "harmless"),
    [
        (CHAT, "mirostat", 2, 0),
        (CHAT, "max_new_tokens", 5, None),
        (COMPLETIONS, "no_repeat_ngram_size", 3, 0),
        (COMPLETIONS, "tools", [FUNCTION], []),
        ("/generate", "min_p", 0.1, 0),
        ("PUT /api", "stop", ["a"], []),
        ("PUT /tokenize", "is_continuaton", True, None),
    ],
)
def test_a_feature_that_a_route_lacks_is_refused_only_if_it_is_asked_for(
    server, route, name, value, harmless
):
    refusal = ask(server, route, {name: value})
    assert (refusal.ok, name in refusal.text) == (False, True)
    assert ask(server, route, {name: harmless}).ok


@pytest.mark.parametrize(
    ("fields", "is_refused"),
    [
        ({"max_tokens": 2, "max_output_tokens": 2}, False),
        ({"max_tokens": 2, "max_output_tokens": 3}, True),
        ({"repeat_penalty": 1.0, "num_predict": -1, "streaming": False}, False),
        ({"tools": [{"type": "function", "name": "a", "function": {"name": "a"}}]}, False),
        ({"generation_kwargs": {"max_new_tokens": 3}}, True),
        ({"model": "", "temperature": 1, "stop": None, "seed": None, "max_new_tokens": 3}, True),
    ],
    ids=str,
)
def test_another_name_passes_only_if_it_changes_nothing(server, fields, is_refused):
    assert ask(server, CHAT, fields).status_code == (400 if is_refused else 200)


def test_a_function_of_an_unknown_type_is_not_taken_for_a_built_in_tool(server):
    tools = [{"type": "fn", "name": "a", "parameters": {}}]
    assert "`function`" in server.post("/v1/responses", input="a", tools=tools).text


def test_other_fields_pass_and_each_name_is_logged_once(tiny_model, caplog):
    with serve(tiny_model("llama")) as server, caplog.at_level(logging.WARNING):
        for route in [*BODIES] * 2:
            response = ask(server, route, {"trace\n\u202e": "secret"})
            assert (response.ok, "error_type" in response.text) == (True, False)
        for _ in range(2):
            assert ask(server, CHAT, {"messages": [HELLO | {"mood": 1}] * 2, "mode": "a"}).ok
        names = [message.split("'")[1] for message in caplog.messages]
        assert names == [r"trace\n\u202e", "messages[].mood", "mode"]
        assert "secret" not in caplog.text

        for batch_index in range(30):
            fields = {f"{batch_index} {index} " + "x" * 1000: 1 for index in range(200)}
            assert ask(server, "/tokenize", fields).ok
    assert (len(caplog.messages), max(map(len, caplog.messages)) < 200) == (1001, True)


def test_the_stream_names_the_right_key_too(tiny_model):
    with serve(tiny_model("llama"), stream_bind=ANY_PORT) as server, bare(server) as client:
        for fields in [{"params": {"max_new_tokens": 1}}, {"max_tokens": 1}]:
            client.send("submit", id=0, prompt="a", **fields)
            assert "`params.max_tokens`" in client.entries()[0]["error"]


def shapes_in(hint):
    """The TypedDicts of a union, each as its fields' types."""
    if is_typeddict(hint):
        return [get_type_hints(hint)]
    return [shape for inner in typing.get_args(hint) for shape in shapes_in(inner)]


def filled(shape, depth):
    """With every field set, to a value that is not empty and may be of the wrong type."""
    values = {}
    for name, hint in shape.items():
        if name in ("type", "role"):
            while typing.get_args(hint):  # to a literal, which may be optional
                hint = typing.get_args(hint)[0]
            values[name] = str(hint)
        elif depth and (inner := shapes_in(hint)):
            values[name] = filled(inner[0], depth - 1)
        else:
            values[name] = 1
    return values


def sent_by_clients():
    """Each route with one field that a client's own types allow."""
    for route, params in [
        (CHAT, chat_create_params.CompletionCreateParamsStreaming),
        (COMPLETIONS, completion_create_params.CompletionCreateParamsStreaming),
        (RESPONSES, response_create_params.ResponseCreateParamsStreaming),
        (RESPONSES + "/input_tokens", input_token_count_params.InputTokenCountParams),
    ]:
        yield from ((route, dict([x])) for x in filled(get_type_hints(params), 1).items())
    for route, name, hint in [
        (CHAT, "messages", ChatCompletionMessageParam),
        (CHAT, "tools", ChatCompletionToolUnionParam),
        (RESPONSES, "tools", ToolParam),
    ]:
        yield from ((route, {name: [filled(shape, 1)]}) for shape in shapes_in(hint))
    for shape in shapes_in(ResponseInputItemParam):
        if (item := filled(shape, 0))["type"].startswith(
            ("message", "reasoning", "func", "custom")
        ):
            yield RESPONSES, {"input": [item]}
    client, types = huggingface_hub.InferenceClient, text_generation.types
    for name in {*inspect.signature(client.chat_completion).parameters} - {"self", "extra_body"}:
        yield CHAT, {name: 1}
    yield from ((CHAT, {name: 1}) for name in types.ChatRequest.model_fields)
    yield from (("/generate", {name: 1}) for name in types.Request.model_fields)
    names = {*inspect.signature(client.text_generation).parameters, *types.Parameters.model_fields}
    for name in names - {"self", "prompt", "model", "stream"}:
        yield "/generate", {"parameters": {"max_new_tokens": 1, name: 1}}
    # Codex's and the Megatron client's own.
    yield RESPONSES, {"client_metadata": {"thread_id": "a"}}
    yield RESPONSES, {"stream_options": {"reasoning_summary_delivery": "a"}}
    yield "PUT /api", {"model_name": "a"}


def test_no_field_of_a_real_client_is_taken_for_a_mistake(server, monkeypatch):
    checker, mistakes, cases = server.service.field_checker, [], list(sent_by_clients())
    check = checker.check

    def watch(fields, values):
        try:
            check(fields, values)
        except Exception as error:
            mistakes.append(str(error))

    monkeypatch.setattr(checker, "check", watch)
    for route, fields in [*cases, (CHAT, {"sed": 1})]:
        ask(server, route, fields)
    assert (len(cases) > 150, mistakes) == (True, ["there is no field 'sed'; did you mean `seed`?"])


@functools.cache
def options_of_lm_evals_tasks():
    """One task's for each set of names."""
    found = {}
    for path in sorted((Path(lm_eval.__file__).parent / "tasks").rglob("*yaml")):
        _, key, rest = path.read_bytes().partition(b"\ngeneration_kwargs:\n")
        if key:
            own = [x for x in rest.splitlines() if x[:1] != b"#"]
            end = next((i for i, x in enumerate(own) if x[:1].strip()), len(own))
            with contextlib.suppress(yaml.YAMLError):  # it has a tag of the harness's own
                options = yaml.load(b"\n".join(own[:end]), yaml.CSafeLoader)
                found.setdefault(frozenset(options), options)
    return list(found.values())


@pytest.mark.parametrize(
    ("route", "model", "prompt"),
    [(COMPLETIONS, LocalCompletionsAPI, "a"), (CHAT, LocalChatCompletion, [HELLO])],
)
def test_what_lm_eval_sends_for_its_own_tasks_passes(server, route, model, prompt):
    client = model(model="served/name", base_url=server.url + route, tokenizer_backend=None)
    tasks = [x for x in options_of_lm_evals_tasks() if x.get("num_beams", 1) == 1]
    assert any("max_new_tokens" in options for options in tasks)
    for options in tasks:
        options = options | {"max_gen_toks": 1}
        body = client._create_payload(prompt, generate=True, gen_kwargs=options, seed=1)
        assert server.request("POST", route, body).status_code == 200, body


def test_a_batch_refuses_such_a_line_and_an_audit_confirms_an_old_answer_to_it(tmp_path):
    released = Path(__file__).parents[1] / "data" / "0.1.0"
    lines = [line("a", prompt="a", stop_sequences=["b"]), line("b", prompt="a", trace=1)]
    source = write(tmp_path / "new.jsonl", lines)
    batch(released / "model", source, tmp_path / "answers.jsonl")
    refused, answered = read(tmp_path / "answers.jsonl")
    assert ("`stop`" in refused["error"]["message"], answered["error"]) == (True, None)

    shutil.copytree(released / "record-v1", tmp_path, dirs_exist_ok=True)
    asked = read(tmp_path / "in.jsonl")
    for request in asked:
        request["body"] |= {"max_new_tokens": 1, "temprature": 9, "mirostat": 2}
    write(tmp_path / "in.jsonl", map(json.dumps, asked))
    assert verdicts(audit(released / "model", tmp_path)) == ["confirmed"] * 5


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/completions", {"prompt": "a", "lora": "sql"}, "here it is `model`"),
        ("/v1/responses", {"input": "a", "adapter_id": "sql"}, "here it is `model`"),
        ("/generate", {"inputs": "a", "lora_path": "sql"}, "here it is `parameters.adapter_id`"),
        ("/v1/completions", {"prompt": "a", "image_data": "a"}, "`image_data` is not supported"),
        ("/v1/embeddings", {"input": "a", "input_type": "query"}, "here it is `prompt_name`"),
        ("/v1/embeddings", {"input": "a", "output_dimension": 8}, "here it is `dimensions`"),
        ("/v1/embeddings", {"input": "a", "normalize": False}, "`normalize` is not supported"),
        ("/v1/rerank", {"query": "a", "max_tokens_per_doc": 8}, "here it is `truncate`"),
    ],
)
def test_others_names_for_adapters_images_and_vectors_do_not_pass(server, path, body, words):
    response = server.post(path, **body)
    assert (response.ok, words in response.text) == (False, True)
