"""How the playground reads its settings, keeps to the server's limits, and words a refusal."""

import contextlib
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from support import tiny
from support.batches import CHAT
from support.serving import serve

MODES = ["Chat", "Completion"]


def type_into(ui, name, text):
    """Key by key, since a browser may drop some keys."""
    ui.field(name).clear()
    ui.field(name).press_sequentially(text)


def check_refused(ui, text, words):
    ui.draft.fill(text)
    ui.page.locator("#send").click()
    expect(ui.error).to_contain_text(words)
    assert ui.draft.input_value() == text


def test_a_restart_brings_the_new_model_and_its_limits(visit, tiny_model):
    def restart(variant, **options):
        running.close()
        server = running.enter_context(serve(tiny_model(variant), **options))
        server.says("a", tiny.EOS)
        return server

    with contextlib.ExitStack() as running:
        url = restart("llama").url
        ui, port = visit(url, refusals=[400]), urlsplit(url).port
        header = ui.page.locator("#model, #fingerprint")
        ui.ask("Hi")

        server = restart("qwen3", port=port, served_model_name="second", max_n=2)
        ui.ask("And?")
        expect(header).to_have_text(["second", server.model.fingerprint])
        assert ui.page.title() == "second · Lockstep"
        ui.button("Run in a batch of 2").click()
        expect(ui.verdict).to_contain_text("in a batch of 2")

        server = restart("llama", port=port, served_model_name="third", max_alternatives=3)
        ui.button("Run again").click()
        expect(header).to_have_text(["third", server.model.fingerprint])
        expect(ui.error).to_contain_text("The server now gives fewer alternatives than this answer")
        assert ui.ask("More")["top_logprobs"] == 3


def test_numbers_are_read_as_people_type_them(visit, server):
    ui = visit(server.url)
    names = ["temperature", "top_p", "min_p", "repetition_penalty", "top_k", "max_tokens", "seed"]
    type_into(ui, "temperature", "0,7")
    ui.fill(max_tokens=1)
    assert ui.ask("Hi")["temperature"] == 0.7
    for texts, values in [
        (["1,25", ",9", "0,050", "1,1", "040", " 2 ", "+7"], [1.25, 0.9, 0.05, 1.1, 40, 2, 7]),
        (["０．７", "1.", "5e-2", "1.100", "４", "1", "0"], [0.7, 1, 0.05, 1.1, 4, 1, 0]),
    ]:
        for name, text in zip(names, texts, strict=True):
            type_into(ui, name, text)
        body = ui.ask("Hi")
        assert [body[name] for name in names] == values


def test_a_wrong_number_is_refused_beside_its_field(visit, server):
    ui = visit(server.url)
    ui.draft.fill("Hi")
    whole = "Enter a whole number from"
    for name, texts, words in [
        ("alternatives", ["50"], f"{whole} 0 to 20."),
        ("max_tokens", ["1,000", "1.000", "1 0", "2k", "1²"], f"{whole} 1 to 700, in digits only."),
        ("max_tokens", ["0", "701"], f"{whole} 1 to 700."),
        ("top_k", [str(2**31)], f"{whole} 0 to {2**31 - 1}."),
        ("seed", [str(2**64)], f"{whole} 0 to {2**64 - 1}."),
        ("temperature", ["5000", "-1", "0x1", "0.7.", "1/2"], "Enter a number from 0 to 1000."),
        ("temperature", ["1,000"], "Write 1.000 or 1000, whichever you mean."),
        ("top_p", ["90%", "1.1"], "Enter a number from 0 to 1."),
        ("min_p", ["2"], "Enter a number from 0 to 1."),
        ("repetition_penalty", ["0"], "Enter a number from 0.01 to 100."),
    ]:
        for text in texts:
            ui.field(name).fill(text)
            ui.draft.press("Enter")
            expect(ui.field(name)).to_be_focused()
            expect(ui.field(name)).to_have_accessible_description(words)
            assert (ui.field(name).input_value(), ui.draft.input_value()) == (text, "Hi")
        ui.field(name).clear()
        expect(ui.field(name)).to_have_accessible_description("")
    assert ui.sent == []


@pytest.fixture(scope="module")
def strict(tiny_model):
    """Its limits are all below the page's defaults."""
    options = {"max_context": 64, "max_alternatives": 3, "max_n": 1, "max_body_size": 20_000}
    with serve(tiny_model("llama"), max_text_length=10_000, **options) as opened:
        opened.says(*"a" * 64)
        yield opened


@pytest.mark.parametrize("mode", MODES)
def test_with_no_max_tokens_an_answer_may_fill_the_context(visit, strict, mode):
    ui = visit(strict.url)
    ui.switch(mode)
    ui.fill(max_tokens="", alternatives=1)
    body = ui.ask("Hi")
    path = CHAT if mode == "Chat" else "/v1/completions"
    usage = strict.post(path, **body | {"stream": False}).json()["usage"]
    assert (usage["total_tokens"], ui.tokens.count()) == (64, usage["completion_tokens"])


@pytest.mark.parametrize("mode", MODES)
def test_the_defaults_follow_the_servers_limits(visit, strict, mode):
    ui = visit(strict.url)
    ui.switch(mode)
    expect(ui.field("alternatives")).to_have_value("3")
    expect(ui.field("max_tokens")).to_have_value("64")
    ui.ask("Hi")
    assert ui.texts(".ending") == ["cut: the context is full"]
    assert ui.answer.locator(".repeat button:visible").all_text_contents() == ["Run again"]


def test_a_text_that_is_too_long_has_a_way_out(visit, strict):
    ui = visit(strict.url, refusals=[422, 413, 400, 413])
    ui.fill(max_tokens="", alternatives=1)
    ui.ask("Hi")
    check_refused(ui, "More", "the limit is 63. Shorten the message, or press Clear to start anew.")
    ui.button("Clear").click()
    assert ui.ask(ui.draft.input_value())["messages"] == [{"role": "user", "content": "More"}]

    for mode, what in zip(MODES, ["conversation", "text"], strict=True):
        ui.switch(mode)
        check_refused(ui, "w" * 100, f"The {what} is too long for this server: it has ")
        for length in (15_000, 25_000):
            check_refused(ui, "w" * length, f"The {what} is too long for this server. Shorten ")


def test_many_alternatives_shorten_the_answer_to_what_the_server_gives(visit, server, monkeypatch):
    for module in ("server.choices", "server.playground.description"):
        monkeypatch.setattr(f"lockstep.{module}.MAX_ALTERNATIVES", 1000)
    server.says("a", tiny.EOS)
    ui = visit(server.url)
    assert ui.ask("Hi")["max_tokens"] == 200
    ui.button("Run in a batch of 8").click()
    expect(ui.verdict).to_contain_text("Same bits")


@pytest.mark.parametrize(
    ("template", "refusals", "words"),
    [
        (None, [], "This model has no chat template. Use Completion, or start the server with"),
        (
            "{% for m in messages %}{% if m.content == 'No' %}{{ raise_exception('<b>not so') }}"
            "{% endif %}{% endfor %}" + tiny.TEMPLATE,
            [422],
            "The model does not take this conversation (<b>not so). Change it, or use Completion.",
        ),
    ],
    ids=["none", "refusing"],
)
def test_a_chat_that_the_model_cannot_have_has_a_way_out(
    visit, model_copy, template, refusals, words
):
    tiny.edit_json(model_copy / "tokenizer_config.json", chat_template=template)
    with serve(model_copy) as server:
        ui = visit(server.url, refusals=refusals)
        expect(ui.page.locator("#fingerprint")).to_have_text(server.model.fingerprint)
        ui.switch("Chat")
        check_refused(ui, "No", words)


def test_other_refusals_are_in_the_pages_words_and_lose_nothing(visit, server):
    refusals = [
        (429, {"code": "overloaded"}, "The server is busy. Try again in a moment."),
        (403, {"code": "origin"}, f"Start it with --cors-allow-origin {server.url}, or with"),
        (503, {"message": "a full disk"}, "could not answer (a full disk). Try again in a moment."),
        (502, None, "The server could not answer (status 502). Try again in a moment."),
        (400, {"message": "a new rule"}, "The server refused the request (a new rule)."),
    ]
    ui = visit(server.url, refusals=[status for status, *_ in refusals] + ["net::ERR_FAILED"])
    check_refused(ui, "", "Write a message first.")
    for status, error, words in refusals:
        reply = {"status": status} | ({"json": {"error": error}} if error else {"body": "<html>"})
        ui.page.route("**" + CHAT, lambda route, _, reply=reply: route.fulfill(**reply))
        check_refused(ui, "Hi", words)
    ui.page.route("**/*", lambda route: route.abort())
    check_refused(ui, "Hi", "The server cannot be reached. Check that it runs, and try again.")
    expect(ui.page.locator("article")).to_have_count(0)
