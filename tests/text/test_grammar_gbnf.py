"""GBNF has the language that it has in llama.cpp."""

import itertools
import json
import random
import re

import pytest

from lockstep import RequestError
from lockstep.engine.constraint import allows
from lockstep.server.openai.formats import read_grammar
from support.masks import CHAT, start, takes

END_THINK = CHAT.tokenizer.added_ids["</think>"]
SUMS = """
root ::= (sum "=" blank atom "\\n")+
sum ::= atom ("+" atom)*
atom ::= name | "(" blank sum ")" blank
name ::= [a-z]+ blank
blank ::= [ \\n]*
"""
NESTED_TEXT = """
root ::= "(" blank ((root | text) blank)* ")"
text ::= [^()]+
blank ::= " "*
"""


def gbnf(text):
    return read_grammar({"guided_grammar": text})


# In these two tables, llama.cpp took each good text and refused each bad one.
SYNTAX = [
    (r'root ::= "d\u00e9cade"', ["décade"], ["d\ue9cade"]),
    (r'root ::= "\x41\u0041B\U0001F414\U000000e9a"', ["AAB🐔éa"], ["AAB"]),
    (r"root ::= [\u0041-\u0043\x2d\U000000e9]", ["A", "C", "-", "é"], ["D", "0", "u"]),
    (r'root ::= "\t\r\n\\\"\[\]\-\x1b\x7f"', ['\t\r\n\\"[]-\x1b\x7f'], [""]),
    ('root ::= "a\tb\nc" [\n]', ["a\tb\nc\n"], ["a\tbc\n"]),
    ("root ::= . .", ["a\n", "🐔\r"], ["a", "abc"]),
    ("root ::= [a&&b~~[:] [+--] [a-] [a-c-e]", ["&,-e", "[+a-", "~-ab"], ["a.aa", "a+ad"]),
    (r"root ::= [^^] [a^] [\]/]", ["a^]", "\na/"], ["^a]", "ab]"]),
    ('root ::= [z-a0] [] "x" [^]', ["0x"], ["ax", "0xa"]),
    (r"root ::= [\uD000-\uE000] [\x80-\UFFFFFFFF]", ["\ue000\U0010ffff"], ["\ue001é", "\ud000a"]),
    ('root ::= "ab"{2} "c"{ 1 , } "d"{0,2} "e"{0}', ["ababc", "ababccdd"], ["abbc", "ababce"]),
    ('root ::= "a"{2}{2} "b"+?', ["aaaa", "aaaabb"], ["aa", "aaaaa"]),
    ('root ::= ( | "a") (() | "b" | ) ""', ["", "a", "ab"], ["ba"]),
    (
        'root ::= a A a-b aB 1\na ::= "a"\nA ::= "b"\na-b ::= "c"\naB ::= "d"\n1 ::= "e"',
        ["abcde"],
        [],
    ),
    ('root ::= start "b"\nstart ::= "a"', ["ab"], ["a"]),
    ('root ::= "a"\nroot ::= "b"', ["b"], ["a"]),
    ('# "x\r\nroot ::= # ::=\r\n "#" | # (\r\n ("a" # )\r "b")\r', ["#", "ab"], ["a"]),
    ('root ::= "\nstart: x" | "%json {}" | "stop="', ["\nstart: x", "%json {}", "stop="], ["x"]),
]
LEXEMES = [
    ('root ::= words "."\nwords ::= [^()]+', ["a.", "a. b."], [".", "a", "(a."]),
    (SUMS, ["a=b\n", "(a+bc )\n=\nd \n\nx=y\n"], ["a=b", "a b=c\n"]),
    ('root ::= "a" "bc" | "ab" "d" | "(" root ")"', ["abc", "(abd)"], ["ab", "(abcd)"]),
    ('root ::= n "." | "(" root ")"\nn ::= [0-9]+ ("." [0-9]+)?', ["(1.)", "1.2."], ["1.2"]),
    ('root ::= e "è" | "(" root ")"\ne ::= "é"+', ["(ééè)"], ["(éé)"]),
    ('root ::= "if" root | name "!"\nname ::= [a-z]+', ["if!", "ifif!", "i!"], ["if", "!"]),
    ('root ::= two two | "(" root ")"\ntwo ::= [ab]{1,2}', ["ab", "(aba)"], ["a", "(ababa)"]),
    (NESTED_TEXT, ["( a b (c) d)", "()"], ["(a", "(a))"]),
]


@pytest.mark.parametrize(("text", "good", "bad"), SYNTAX)
def test_the_syntax_means_what_it_means_in_llama_cpp(text, good, bad):
    assert [said for said in good + bad if takes(gbnf(text), said)] == good


@pytest.mark.parametrize(("text", "good", "bad"), LEXEMES)
def test_no_rule_or_literal_takes_what_the_next_one_needs(text, good, bad):
    assert [said for said in good + bad if takes(gbnf(text), said)] == good


@pytest.mark.parametrize(
    ("text", "good", "bad"),
    [
        ('root ::= my_rule\nmy_rule ::= "a"\n  | "b"\n    "c"', ["a", "bc"], ["b", "ac"]),
        ("\ufeff// so\nroot ::= 'a\"' 'b\\'';", ["a\"b'"], ['a"']),
        (r'root ::= "\.\/\f" [\^\.]', ["./\f^"], ["a/\f^"]),
        (r"root ::= [\d\s-] \w [^\W_] [\D]", ["1_aé", " a1 ", "-aaa"], ["aaaa", "1a_a", "1aa1"]),
        ('root ::= "a"{,2}', ["", "aa"], ["aaa"]),
        ('root ::= root "+" n | n\nn ::= [0-9]+', ["1+23+4"], ["1+", "+1"]),
        ('root ::= ("a"*)* "a"', ["a", "aaa"], [""]),
        ('root ::= "a"{1,2001}', ["a" * 2001], ["a" * 2002]),  # llama.cpp drops such a bound
    ],
)
def test_what_people_write_beyond_llama_cpp(text, good, bad):
    assert [said for said in good + bad if takes(gbnf(text), said)] == good


def test_a_grammar_may_name_tokens():
    grammar = gbnf(f'root ::= <think> !<[{END_THINK}]>* </think> "a"')
    assert takes(grammar, "<think>so <think> é</think>a")
    assert not takes(grammar, "<think></think></think>a")
    assert not takes(grammar, CHAT.spelt("<think></think>a"))
    grammar = gbnf('root ::= <[10-12,20]> "a" | <[12]> "b" | !<[10]> "c"')
    endings = {id: [x for x in "abc" if takes(grammar, [id, *CHAT.ids(x)])] for id in (10, 12, 13)}
    assert endings == {10: ["a"], 12: ["a", "b", "c"], 13: ["c"]}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('root ::= [^.] root | "."', "a" * 20_000 + "."),
        (
            'root ::= item more\nmore ::= ("," root)?\nitem ::= "a" | "(" root ")"',
            "a," * 9000 + "a",
        ),
        (NESTED_TEXT, "(" + "a " * 4000 + ")"),
    ],
    ids=["right recursion", "across rules", "ambiguity"],
)
def test_the_parsers_work_does_not_grow_with_the_answer(text, said):
    matcher = start(gbnf(text))
    matcher.advance(CHAT.ids(said[:-1]))
    assert allows(matcher.advance(CHAT.ids(said[-1])), CHAT.end_id)


def test_a_string_among_recursive_rules_stays_one_lexeme():
    """Only then does a mask take microseconds."""
    grammar = gbnf(r"""
        root ::= string | "[" blank (root ("," blank root)*)? blank "]"
        string ::= "'" [^']* "'" blank
        blank ::= (" " blank)?
    """)
    lark = json.loads(CHAT.builder.grammars.compile(grammar).source)["grammars"][1]["lark_grammar"]
    (name,) = re.findall(r"(?m)^(\w+): /.*10ffff", lark)
    (user,) = re.findall(rf"(?m)^(\w+):.* {name}\b", lark)
    assert user.isupper()


def test_large_and_deep_grammars():
    words = " | ".join(f'"w{index}"' for index in range(5000))
    assert takes(gbnf(f'root ::= word | "(" root " " word ")"\nword ::= {words}'), "(w4999 w1)")
    nested = gbnf("root ::= " + '("a" ' * 100 + ")?" * 100)
    assert [takes(nested, "a" * count) for count in (0, 100, 101)] == [True, True, False]
    optional = gbnf("root ::= " + " ".join(f'("k{index}" [0-9]*)?' for index in range(180)))
    assert [takes(optional, text) for text in ("k17k1799", "k29k1")] == [True, False]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('root ::= "a"\nb ::= "a', "in line 2, it cannot go on with '\"a'"),
        ("root ::= a", "the rule 'a' is not defined"),
        ('main ::= "a"', "the rule 'root' is not defined"),
        ('"a"\nroot ::= "a"', "must start with a rule"),
        ('root ::= ("a"\nb ::= "b"', r"a \( has no \)"),
        ('root ::= "a")', r"a \) has no \("),
        ("root ::= *", "nothing to repeat"),
        ('root ::= "a"{3,2}', "no number of repeats"),
        ('root ::= "a"{1 2}', "no number of repeats"),
        (r'root ::= "\d"', r"\\d is no escape"),
        (r'root ::= "\u12"', r"\\u is no escape"),
        (r'root ::= "\ud83d\udc14"', "no character that text can hold"),
        ("root ::= [z-a]", "no character that text can hold"),
        ("root ::= <two words>", "not one of the model's tokens"),
        ("root ::= <[99999]>", "no token id"),
        ('root ::= !<think>* "end"', "where text may come instead"),
        ('root ::= "(" root ")" | [ab]* "a"' + " [ab]" * 30, "more than 2000000 steps"),
    ],
)
def test_what_cannot_be_read_or_enforced_is_refused(text, cause):
    with pytest.raises(RequestError, match=cause):
        start(gbnf(text))


LETTERS, MAX_LENGTH = "ab(é", 4
REPEATS = {"*": (0, 9), "+": (1, 9), "?": (0, 1), "{2}": (2, 2), "{1,3}": (1, 3)}


def joined(heads, tails):
    return {head + tail for head in heads for tail in tails if len(head + tail) <= MAX_LENGTH}


def short_answers(matcher, said):
    mask = matcher.advance(CHAT.ids(said[-1:]))
    if allows(mask, CHAT.end_id):
        yield said
    for letter in LETTERS if len(said) < MAX_LENGTH else "":
        first, *rest = CHAT.ids(letter)
        if allows(mask, first) and all(allows(matcher.fork().advance([first]), id) for id in rest):
            yield from short_answers(matcher.fork(), said + letter)


def random_expression(rng, names, depth):
    """Returns GBNF, and a function from each rule's short texts to the expression's."""
    kind = rng.choice(["literal", "class", "name", *["sequence", "choice", "repeat"] * depth])
    if kind == "literal":
        text = "".join(rng.choices(LETTERS, k=rng.choice([0, 1, 1, 1, 2])))
        return f'"{text}"', lambda _: {text}
    if kind == "class":
        letters = rng.sample(LETTERS, 2)
        return f"[^{''.join(letters)}]", lambda _: set(LETTERS) - set(letters)
    if kind == "name":
        return (name := rng.choice(names)), lambda rules: rules[name]
    left, left_texts = random_expression(rng, names, depth - 1)
    if kind == "repeat":
        least, most = REPEATS[operator := rng.choice(list(REPEATS))]

        def repeated(rules):
            powers = itertools.accumulate([left_texts(rules)] * most, joined, initial={""})
            return set().union(*list(powers)[least:])

        return f"({left}){operator}", repeated
    right, right_texts = random_expression(rng, names, depth - 1)
    if kind == "choice":
        return f"({left} | {right})", lambda rules: left_texts(rules) | right_texts(rules)
    return f"{left} {right}", lambda rules: joined(left_texts(rules), right_texts(rules))


def test_random_grammars_have_the_language_that_their_rules_define():
    names, num_tried = ["root", "x", "y"], 0
    for seed in range(150):
        rng = random.Random(seed)
        rules = {name: random_expression(rng, names, 3) for name in names}
        language = dict.fromkeys(names, frozenset())
        while language != (larger := {name: rules[name][1](language) for name in names}):
            language = larger
        if len(language["root"]) > 1:
            text = "\n".join(f"{name} ::= {body}" for name, (body, _) in rules.items())
            grammar, num_tried = gbnf(text), num_tried + 1
            assert set(short_answers(start(grammar), "")) == language["root"], text
    assert num_tried > 60
