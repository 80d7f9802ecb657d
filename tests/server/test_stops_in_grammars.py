"""A stop string never leaves an answer that its schema does not allow."""

import json

from lockstep import SamplingParams
from support.batches import CHAT, COMPLETIONS, RESPONSES
from support.formats import HELLO

VALUE = {"a": 1, "b": 2}
SCHEMA = {
    "type": "object",
    "properties": {name: {"const": value} for name, value in VALUE.items()},
    "required": list(VALUE),
    "additionalProperties": False,
}
FORMAT = {"name": "x", "schema": SCHEMA, "strict": True}


def test_a_stop_string_does_not_cut_a_schemas_answer(server, llm):
    stop = {"stop": [","], "seed": 1}
    asked = stop | {"response_format": {"type": "json_schema", "json_schema": FORMAT}}
    response = server.post(
        RESPONSES, input="x", text={"format": {"type": "json_schema", **FORMAT}}, **stop
    )
    tgi = stop | {"grammar": {"type": "json", "value": SCHEMA}}
    params = SamplingParams(json_schema=SCHEMA, **stop)
    texts = [
        server.post(COMPLETIONS, prompt="x", max_tokens=99, **asked).json()["choices"][0]["text"],
        server.post(CHAT, messages=HELLO, **asked).json()["choices"][0]["message"]["content"],
        response.json()["output"][0]["content"][0]["text"],
        server.post("/generate", inputs="x", parameters=tgi).json()["generated_text"],
        llm.generate("x", params)[0].text,
        llm.chat(HELLO, params)[0].text,
    ]
    assert list(map(json.loads, texts)) == [VALUE] * 6
