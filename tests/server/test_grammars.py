"""Each way to ask for a schema or a grammar over HTTP, on a model that would never follow one."""

import json
import re
from importlib.metadata import version

import huggingface_hub
import jsonschema
import pytest
import text_generation
from text_generation import errors as tgi_errors
from text_generation.types import Grammar as TgiGrammar

from lockstep import RequestError
from lockstep.server.errors import ApiError
from lockstep.server.openai.formats import read_text_format, read_tool_grammar
from lockstep.text.grammars.grammar import Grammar
from support.serving import frames

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
FOLLOWS = r'\{\s*"ok"\s*:\s*(true|false)\s*\}'
LABELLED = {"name": "answer", "schema": SCHEMA, "strict": False}
UUID4 = {"name": "id", "schema": {"type": "string", "format": "uuid4"}, "strict": True}
CHOICES = ['say "hi"', "é\n", "🐔", ""]

# text-generation uses old parts of pydantic.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def complete(server, **fields):
    return server.post("/v1/completions", **{"prompt": "a", "max_tokens": 99, "seed": 0} | fields)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": LABELLED}}, FOLLOWS),
        ({"response_format": {"type": "json_object", "value": SCHEMA}}, FOLLOWS),
        ({"response_format": {"type": "regex", "value": "a{3}"}}, "aaa"),
        ({"guided_json": json.dumps(SCHEMA), "response_format": {"type": "text"}}, FOLLOWS),
        ({"guided_regex": r"\d{3}", "guided_json": None}, r"\d{3}"),
        ({"guided_choice": CHOICES}, "|".join(CHOICES)),
        ({"guided_choice": [f"n{i}" for i in range(5000)]}, r"n\d{1,4}"),
        ({"guided_grammar": 'root ::= "x" digit\ndigit ::= [0-9]'}, r"x\d"),
        ({"guided_grammar": 'root ::= a "a\\u00e9c"\na ::= "a"{1,3}'}, "a{2,4}éc"),
        ({"guided_json": {"type": "boolean", "readonly": True}}, "true|false"),
        ({"structured_outputs": {"json": SCHEMA, "disable_any_whitespace": False}}, FOLLOWS),
        ({"structured_outputs": {"grammar": 'start: "x" /[0-9]/', "regex": None}}, r"x\d"),
    ],
    ids=lambda value: str(value)[:40].encode("unicode_escape").decode(),
)
def test_each_form_is_enforced(server, fields, pattern):
    choices = complete(server, n=3, prompt=["a", "b"], **fields).json()["choices"]
    assert [choice["finish_reason"] for choice in choices] == ["stop"] * 6
    assert all(re.fullmatch(pattern, choice["text"]) for choice in choices)


@pytest.mark.parametrize(
    "fields",
    [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}],
)
def test_a_json_object_whole_and_streamed(server, fields):
    fields |= {"logit_bias": {str(*server.ids('"')): 9, str(*server.ids("}")): 7}}
    text = complete(server, **fields).json()["choices"][0]["text"]
    assert isinstance(json.loads(text), dict)
    *chunks, _ = frames(complete(server, stream=True, **fields))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == text


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"response_format": "json"}, "response_format must be an object"),
        ({"response_format": {"type": "structural_tag"}}, "response_format.type must be one of"),
        ({"response_format": {"type": "json_schema"}}, "json_schema.schema must be a JSON schema"),
        ({"response_format": {"type": "json_schema", "json_schema": SCHEMA}}, "the key 'type'"),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, "the key 'schema'"),
        ({"response_format": {"type": "text", "value": SCHEMA}}, "type must be one of"),
        ({"guided_json": {"not": {"const": 1}}}, "keyword 'not'"),
        ({"guided_json": {"const": "\x1b[0m"}}, "control character U+001B"),
        ({"response_format": {"type": "json_schema", "json_schema": UUID4}}, "format 'uuid4'"),
        ({"guided_json": {}, "guided_regex": "a"}, "guided_json and guided_regex rule each"),
        ({"guided_choice": []}, "one or more strings"),
        ({"guided_choice": [1]}, "an entry of guided_choice must be a string"),
        ({"guided_grammar": "root ::= ("}, "neither Lark nor GBNF"),
        ({"guided_whitespace_pattern": " *"}, "`guided_whitespace_pattern` is not supported"),
        ({"structured_outputs": {"schema": SCHEMA}}, "the key 'schema'"),
        ({"structured_outputs": {"structural_tag": "x"}}, "`structural_tag` is not supported"),
        ({"json_schema": SCHEMA}, "`json_schema` is not supported"),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos cannot go with"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(server, fields, cause):
    response = complete(server, **fields)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_the_forms_of_the_responses_api_and_of_custom_tools():
    assert read_text_format({"type": "json_schema", **LABELLED}) == Grammar("json_schema", SCHEMA)
    assert read_text_format({"type": "json_object"}).source == {"type": "object"}
    for read in (read_text_format, read_tool_grammar):
        assert read(None) is read({"type": "text"}) is None
        with pytest.raises(ApiError, match="the key 'schema'"):
            read({"type": "text", "schema": SCHEMA})
    flat = {"syntax": "regex", "definition": "a"}
    for format in (flat, {"grammar": flat}):
        assert read_tool_grammar({"type": "grammar", **format}) == Grammar("regex", "a")
    with pytest.raises(RequestError, match="syntax must be one of lark, regex"):
        read_tool_grammar({"type": "grammar", "syntax": "gbnf", "definition": "a"})


def test_text_generation(server):
    client = text_generation.Client(server.url, timeout=60)
    for value in (SCHEMA, json.dumps(SCHEMA)):
        options = {"grammar": TgiGrammar(type="json", value=value), "max_new_tokens": 99}
        answer = client.generate("a", **options)
        jsonschema.validate(json.loads(answer.generated_text), SCHEMA)
        assert answer.details.finish_reason == "eos_token"
        assert [f.token for f in client.generate_stream("a", **options)] == answer.details.tokens
    # Its logprobs come after the grammar.
    answer = client.generate("a", grammar=TgiGrammar(type="regex", value="7[01]"), top_n_tokens=5)
    assert answer.details.tokens[0].logprob == 0
    assert [len(top) for top in answer.details.top_tokens] == [1, 2, 1]
    with pytest.raises(tgi_errors.ValidationError, match="unclosed group"):
        client.generate("a", grammar=TgiGrammar(type="regex", value="(a"))


def test_inference_client(server):
    client = huggingface_hub.InferenceClient(server.url, provider="hf-inference")
    grammar = {"type": "json_schema", "value": {"name": "answer", "schema": SCHEMA}}
    assert re.fullmatch(
        FOLLOWS, client.text_generation("a", grammar=grammar, return_full_text=False)
    )
    answer = client.chat_completion(
        [{"role": "user", "content": "a"}],
        response_format={"type": "json_schema", "json_schema": LABELLED},
    )
    assert re.fullmatch(FOLLOWS, answer.choices[0].message.content)
    assert client.get_endpoint_info()["llguidance_version"] == version("llguidance")
