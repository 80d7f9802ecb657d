"""Schemathesis, from the server's own OpenAPI document."""

import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from lockstep.server.app import ROUTES
from support import effort
from support.serving import serve

CHECKS = [not_a_server_error, content_type_conformance, response_schema_conformance]
VALID = {
    "prompt": "a",
    "messages": [{"role": "user", "content": "a"}],
    "input": "a",
    "inputs": "a",
    "prompts": ["a"],
}


@pytest.fixture(scope="module")
def document(tiny_model):
    # Small limits keep the valid requests quick.
    with serve(tiny_model("llama"), max_context=96, max_n=4, max_beam_width=4) as server:
        yield schemathesis.openapi.from_url(server.url + "/openapi.json")
        server.reset()


def check(case):
    response = case.call_and_validate(checks=CHECKS)
    assert b"an internal error" not in response.content  # a stream's status cannot tell


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: f"{route.method} {route.path}")
@settings(max_examples=effort.count(20, 50))
@given(data=st.data())
def test_no_request_gets_a_500_or_an_answer_that_the_document_rules_out(document, route, data):
    operation = document[route.path.replace(":path", "")][route.method]
    modes = (
        list(schemathesis.GenerationMode) if route.takes else [schemathesis.GenerationMode.POSITIVE]
    )
    case = data.draw(st.one_of(operation.as_strategy(generation_mode=mode) for mode in modes))
    check(case)
    # Most bodies are refused for their first odd field, so each field also goes into a valid one.
    body = case.body if isinstance(case.body, dict) else {}
    nested = body["parameters"] if isinstance(body.get("parameters"), dict) else {}
    for fields in [
        *({k: v} for k, v in body.items()),
        *({"parameters": {k: v}} for k, v in nested.items()),
    ]:
        case.body = VALID | fields
        check(case)


def test_the_docs_page_loads_the_document(server):
    assert server.get("/api-doc/openapi.json").json() == server.get("/openapi.json").json()


def test_no_two_shapes_share_a_name_in_the_document():
    shapes = [x for route in ROUTES for x in (route.takes, route.gives) if x is not None]
    named = [pair for x in shapes for pair in TypeAdapter(x).json_schema().get("$defs", {}).items()]
    last = dict(named)
    assert {name for name, schema in named if schema != last[name]} == set()
