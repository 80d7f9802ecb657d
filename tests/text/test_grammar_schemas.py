"""Whatever a schema's masks allow is valid under it."""

import datetime
import json
import random
import re

import jsonschema
import pytest
import referencing

from lockstep import RequestError
from lockstep.server.openai.formats import read_text_format
from lockstep.text.grammars.grammar import Grammar
from support.masks import start, takes, walk


def schema(value):
    return Grammar("json_schema", value)


def strict(value):
    return read_text_format({"type": "json_schema", "schema": value, "strict": True})


def taken(given, values):
    grammar = given if isinstance(given, Grammar) else schema(given)
    return [value for value in values if takes(grammar, json.dumps(value, ensure_ascii=False))]


def validator(given):
    return jsonschema.validators.validator_for(given)(
        given, format_checker=jsonschema.FormatChecker(), registry=referencing.Registry()
    )


@pytest.mark.parametrize(
    "given",
    [
        {"const": "\x1b[0m"},
        {"enum": ["a", "a\x00"]},
        {"items": {"const": {"a": ["\x7fb"]}}},
        {"type": "string", "pattern": r"^\x1b\[0m$"},
        {"type": "string", "pattern": "^a[\x0b]b$"},
    ],
    ids=json.dumps,
)
def test_a_string_that_needs_a_control_character_is_refused(given):
    with pytest.raises(RequestError, match=r"control character U\+00|Regex is empty"):
        start(schema(given))


@pytest.mark.parametrize(
    "pattern",
    [
        *(r"^(x|a\x1bb)$", r"^(x|a\u007fb)$", r"^(x|a\vb)$", r"^a\x00?b$"),
        *('^[^"]*$', r"^[^\\]+$", r"^[^/\\\n]$", r"^[\x00-\x20]$", r'^([^"\x00]|\x00)$'),
        *("^[a&&b]$", "^[a~~b]$", "^[+--]$", "^[[a]]$", "^[]a]$", r"^[a\-x]$", r"^[\]-a]$"),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_pattern_matches_what_a_validator_says(pattern):
    texts = ["ab", "a]", "[]", *'abx"\\/\t &~+,-[]^']
    matching = [text for text in texts if re.search(pattern, text)]
    assert taken({"pattern": pattern}, texts) == matching
    objects = [{text: 1} for text in texts]
    given = {"patternProperties": {pattern: {}}, "additionalProperties": False}
    assert taken(given, objects) == [{text: 1} for text in matching]


@pytest.mark.parametrize(
    "given",
    [
        {"type": "boolean", "readonly": True},
        {"type": "boolean", "maxlength": 1, "self": {"if": 1}, "_format": 1, "then": False},
        {"properties": {"a": {"type": "integer", "javaType": {"$ref": "Long"}}}},
        {"$ref": "#/components/a", "components": {"a": {"type": "boolean", "name": "a"}}},
        {"type": "boolean", "$defs": {"unused": {"if": {}}}},
        {"items": {"id": "inner", "$ref": "#/$defs/a"}, "$defs": {"a": {"const": 1}}},
        {"propertyNames": {"enum": ["b"], "label": "B"}},
        {"oneOf": [{"$ref": "#/a"}, {"type": "boolean"}], "a": {"type": "array"}},
    ],
    ids=json.dumps,
)
def test_keywords_outside_the_specification_are_notes(given):
    values = [True, 1, "a", [1], [2], {"a": 1}, {"a": "x"}, {"b": 1}]
    assert taken(given, values) == list(filter(validator(given).is_valid, values)) != values


def test_what_a_ref_finds_among_notes_is_checked():
    with pytest.raises(RequestError, match=r'"#/mine/a", .* keyword .contains'):
        start(schema({"$ref": "#/mine/a", "mine": {"a": {"contains": {}}}}))
    with pytest.raises(RequestError, match="keyword 'divisibleBy'"):
        start(schema({"$schema": "http://json-schema.org/draft-03/schema#", "divisibleBy": 2}))


@pytest.mark.parametrize(
    ("given", "good", "bad"),
    [
        ({"items": [{"const": 1}], "allOf": [{}], "additionalItems": False}, [[1]], [[1, 2]]),
        ({"prefixItems": [{"const": 1}], "additionalItems": False}, [[1, 2]], [[2]]),
        ({"minimum": 1, "allOf": [{}], "exclusiveMinimum": True}, [2], [1]),
    ],
)
def test_keywords_of_older_drafts_hold_in_any_order(given, good, bad):
    assert taken(given, good + bad) == good


def optional(count, **keywords):
    properties = {f"p{index}": {"type": "null"} for index in range(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False, **keywords}


@pytest.mark.parametrize(
    ("given", "value"),
    [
        (optional(600), {"p0": None, "p599": None}),
        (optional(1000), {f"p{index}": None for index in range(0, 1000, 100)}),
        (optional(45, minProperties=1), {"p0": None, "p44": None}),
        (
            {
                "anyOf": [
                    optional(2, required=[f"k{n}"]) | {"additionalProperties": True}
                    for n in range(400)
                ]
            },
            {"p0": None, "k399": 1},
        ),
        ({"maxLength": 5000, "pattern": r"^(?:\S+\s+){0,99}\S+$"}, "a b"),
    ],
    ids=["600", "1000", "minProperties", "anyOf", "words"],
)
def test_a_wide_schema_is_followed_to_the_end(given, value):
    assert taken(given, [value]) == [value]


@pytest.mark.parametrize(
    "given",
    [
        optional(1001),
        optional(1002, required=["p0"]),
        optional(64, minProperties=1),
        {
            "items": {"anyOf": [{"$ref": "#/a"}, {"$ref": "#/b"}]},
            "a": optional(600),
            "b": optional(600),
        },
        {"enum": [[index] for index in range(2001)]},
        {"anyOf": [{"required": ["a", str(index)]} for index in range(501)]},
        {"anyOf": [{"type": "array", "items": optional(600)} for _ in range(2)]},
        {"anyOf": [{"required": ["x"], "properties": {"x": optional(20)}} for _ in range(200)]},
        {"anyOf": [{"type": "array", "items": {"const": index}} for index in range(3000)]},
    ],
    ids=[
        *("1001", "after a required one", "minProperties", "anyOf", "enum", "no tags"),
        *("in arrays", "in objects", "arrays"),
    ],
)
def test_a_schema_too_wide_to_follow_is_refused_at_the_start(given):
    with pytest.raises(RequestError, match="more than 1000 optional properties"):
        start(schema(given))


def test_dates_and_times_are_those_that_exist():
    years = ["0000", "0001", "0400", "1900", "2000", "2023", "2024"]
    days = [f"{year}-02-{day}" for year in years for day in (28, 29, 30)]
    days += [f"2023-{month:02}-{day:02}" for month in range(14) for day in (0, 1, 29, 30, 31, 32)]
    times = ["10:15:59Z", "10:15:60Z", "23:59:60Z", "24:00:00Z", "00:00:00.5+23:59", "10:60:00Z"]

    def exists(kind, text):
        try:
            return kind.fromisoformat(text) is not None and not text.startswith("24:")
        except ValueError:
            return False

    real_days = [day for day in days if exists(datetime.date, day)]
    real_times = [time for time in times if exists(datetime.time, time)]
    assert taken({"format": "date"}, days) == real_days
    assert taken({"format": "time"}, times) == real_times
    both = [*(f"{day}T10:15:59Z" for day in days), *(f"2024-02-29T{time}" for time in times)]
    assert len(taken({"format": "date-time"}, both)) == len(real_days) + len(real_times)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("hostname", ["a." * 126 + "a"], ["a." * 126 + "ab"]),
        ("idn-hostname", ["a-b.c"], ["ab--c", "a b"]),
        ("idn-email", ["a@b.c"], ["a"]),
        ("iri", ["a:b"], ["a"]),
        ("uri-reference", ["", "https://a/b", "../a:b/?c#d", "//a:1/", "#a"], ["a b", ":a", "%"]),
        ("uri-template", ["/a/{b}{?c,d*}"], ["{", "{a b}"]),
        ("json-pointer", ["", "/a~1b/"], ["a", "/~2"]),
        ("relative-json-pointer", ["0", "1/a", "10#"], ["01", "/a"]),
        ("regex", [r"^[a-z0-9_]+\.(a|b){2}$"], ["(", "*", "a\\", "[z-a]"]),
    ],
)
def test_the_specifications_other_formats(name, good, bad):
    assert taken(strict({"type": "string", "format": name}), good + bad) == good


@pytest.mark.parametrize(
    "given",
    [
        {"type": "string", "format": "uuid4"},
        {"properties": {"a": {"type": ["null", "string"], "format": "path"}}},
        {"propertyNames": {"format": "path"}},
    ],
)
def test_an_unknown_format_is_refused_if_the_schema_is_strict(given):
    start(schema(given))
    with pytest.raises(RequestError, match=r"format '(uuid4|path)'|propertyNames"):
        start(strict(given))


def test_a_strict_integer_keeps_to_the_range_of_its_format():
    values = [-129, -128, -1, 127, 128, 255, 256]
    assert taken(strict({"type": "integer", "format": "int8"}), values) == [-128, -1, 127]
    assert taken(strict({"type": "integer", "format": "uint8"}), values) == [127, 128, 255]
    assert taken(strict({"type": "number", "format": "double"}), values) == values


PATTERNS = ["^a", "^[ab]+$", '^[^"]*$', r"^[^\\]{1,3}$", r"^(a|\x1bb)$"]
VALUES = [None, True, 0, -1, 0.5, "a", '"\\\n', [1], {"a": 1}]


def random_schema(rng, kind, depth):
    def inner():
        return random_schema(rng, rng.choice(list(keywords)), depth - 1) if depth else False

    def branches():
        return [random_schema(rng, kind, depth - 1) for _ in range(2)] if depth else [{}]

    def one_of(*options):
        return lambda: rng.choice(options)

    bound, count = one_of(-2, -0.5, 0, 0.25, 1, 10), one_of(0, 1, 2)
    bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    keywords = {
        "number": dict.fromkeys(bounds, bound),
        "integer": dict.fromkeys(bounds, bound) | {"multipleOf": one_of(2, 3)},
        "string": {
            "minLength": count,
            "maxLength": one_of(2, 10),
            "pattern": one_of(*PATTERNS),
            "format": one_of("date", "ipv4", "regex", "mine"),
        },
        "array": {
            "items": inner,
            "prefixItems": lambda: [inner()],
            "additionalItems": inner,
            "minItems": count,
            "maxItems": count,
        },
        "object": {
            "properties": lambda: {"a": inner(), "b": inner()},
            "required": one_of(["a"], ["b", "c"]),
            "additionalProperties": inner,
            "patternProperties": lambda: {rng.choice(PATTERNS): inner()},
            "minProperties": count,
        },
    }
    chosen = [(key, make()) for key, make in keywords[kind].items() if rng.random() < 0.4]
    chosen += [(key, branches()) for key in ("allOf", "anyOf", "oneOf") if rng.random() < 0.15]
    chosen += [("type", kind), ("enum" if rng.random() < 0.1 else "notes", rng.sample(VALUES, 6))]
    return dict(rng.sample(chosen, len(chosen)))


def test_random_walks_through_random_schemas_are_valid():
    num_answers = 0
    for seed in range(400):
        rng = random.Random(seed)
        given = random_schema(
            rng, rng.choice(["number", "integer", "string", "array", "object"]), 2
        )
        try:
            start(schema(given))
        except RequestError:
            continue
        for text in filter(None, (walk(schema(given), n, '"}],\\a0') for n in range(4))):
            assert validator(given).is_valid(json.loads(text)), (given, text)
            num_answers += 1
    assert num_answers > 600
