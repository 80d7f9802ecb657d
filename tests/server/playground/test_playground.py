"""The page at /ui, in Chromium."""

import contextlib
import json
import math
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from playwright.sync_api import expect

from support import tiny
from support.batches import CHAT, COMPLETIONS
from support.formats import chat_in, save_tokenizer, says
from support.playground import tamper
from support.serving import eventually, serve, serve_script
from support.tiny_vision import data_url, draw, saved

HTML = "<img src=x onerror=\"document.title=1\"><script>alert(1)</script> &amp; </div><b>'b'</b>"
KEY = "s3cret&key"


def test_a_chat_shows_the_models_own_probabilities_to_pointer_and_keys(visit, server):
    ui = visit(server.url)
    expect(ui.page.locator("#fingerprint")).to_have_text(server.model.fingerprint)
    ids = server.says("the old mill")
    ui.fill(max_tokens=len(ids), temperature=0.5, seed=2**64 - 1, system_prompt="Be brief.")
    body = ui.ask("Hi")
    assert (body["temperature"], body["seed"], "top_p" in body) == (0.5, 2**64 - 1, False)
    assert body["messages"][0] == {"role": "system", "content": "Be brief."}
    entries = server.post(CHAT, **body | {"stream": False}).json()["choices"][0]["logprobs"]
    entries = entries["content"]
    assert ui.tokens.all_text_contents() == [entry["token"] for entry in entries]
    count, latency, speed, ending, seed = ui.texts(".facts li")
    assert (count, ending, seed) == (f"{len(ids)} tokens", "cut at the limit", f"seed {2**64 - 1}")
    assert re.fullmatch(r"\d+ ms to first token, [\d.]+ tokens/s", f"{latency}, {speed}")

    def check_card(index):
        caption = ui.card.locator("caption")
        expect(caption).to_contain_text(f"id {ids[index]} ")
        entry = entries[index]
        assert np.float32(caption.text_content().split()[-1]) == np.float32(entry["logprob"])
        assert ui.card.locator(".chosen th").text_content() == entry["token"].replace(" ", "·")
        shown = [float(x[:-1]) for x in ui.card.locator("td:last-child").all_text_contents()[:5]]
        best = [100 * math.exp(other["logprob"]) for other in entry["top_logprobs"]]
        assert shown == pytest.approx(best, abs=0.05)  # half of the last digit

    ui.tokens.nth(1).hover()
    check_card(1)
    ui.page.mouse.move(0, 0)
    expect(ui.card).to_be_hidden()
    ui.page.get_by_role("button", name="Clear").focus()
    for key, index in [("Tab", 0), ("End", -1), ("ArrowLeft", -2)]:
        ui.page.keyboard.press(key)
        check_card(index)
    ui.page.keyboard.press("Escape")
    expect(ui.card).to_be_hidden()


@pytest.mark.parametrize("mode", ["Chat", "Completion"])
def test_a_drawn_seed_gives_the_same_bits_again_and_can_be_reused(visit, server, mode):
    ui = visit(server.url)
    ui.page.get_by_label(mode, exact=True).check()
    ui.fill(max_tokens=12)
    body = ui.ask("Once")
    (text,), (seed,), (count,) = map(ui.texts, [".content", ".seed button", ".count"])
    body |= {"stream": False, "seed": int(seed)}
    (choice,) = server.post(CHAT if mode == "Chat" else COMPLETIONS, **body).json()["choices"]
    assert text == (choice["message"]["content"] if mode == "Chat" else "Once" + choice["text"])

    ui.fill(temperature=0)  # a repeat is of the request as it was
    ui.button("Run again").click()
    expect(ui.verdict).to_have_text(f"Same bits {count} and every logprob.")
    with ui.page.expect_request("**/completions") as sent:
        ui.button("Run in a batch of 8").click()
    expect(ui.verdict).to_have_text(f"Same bits {count} and every logprob, in a batch of 8.")
    assert sent.value.post_data_json["n"] == 8
    ui.button(seed).click()
    expect(ui.page.get_by_label("Seed")).to_have_value(seed)


def entry_of(chunk):
    return chunk["choices"][0]["logprobs"]["content"][0]


def flip_last_bit(score):
    flipped = np.float32(score["logprob"]).view(np.uint32) ^ np.uint32(1)
    score["logprob"] = float(flipped.view(np.float32))


def test_running_again_notices_any_difference(visit, server):
    def end_early_on_another_model(chunks):
        chunks[1]["choices"][0]["finish_reason"] = "stop"
        chunks[1]["system_fingerprint"] = "fp_other"

    ids = server.says("the old mill")
    ui = visit(server.url)
    ui.fill(max_tokens=len(ids))
    ui.ask("Hi")
    third = ui.tokens.nth(2).text_content()
    for change, reason in [
        (lambda x: flip_last_bit(entry_of(x[2])), "Token 3 had the logprob"),
        (lambda x: flip_last_bit(entry_of(x[2])["top_logprobs"][4]), "Token 3 has other altern"),
        (lambda x: x[2]["choices"][0].update(token_ids=[0]), f"Token 3 had the id {ids[2]}, "),
        (end_early_on_another_model, "It ended after 2 tokens. The fingerprint was fp_"),
    ]:
        tamper(ui.page, change)
        ui.button("Run again").click()
        expect(ui.verdict).to_contain_text("Different " + reason)
        assert ui.texts(".parted") == [third]


def test_running_again_sends_the_date_that_the_answer_had(visit, model_copy):
    template = "{{ strftime_now('%d %B %Y') }}" + tiny.TEMPLATE
    tiny.edit_json(model_copy / "tokenizer_config.json", chat_template=template)
    with serve(model_copy) as server:
        ui = visit(server.url)
        ui.fill(max_tokens=3)

        def ask_on_another_day(route):
            body = route.request.post_data_json | {"date": "2024-02-29"}
            route.continue_(post_data=json.dumps(body))

        ui.page.route("**" + CHAT, ask_on_another_day, times=1)
        ui.ask("Hi")
        ui.button("Run again").click()
        expect(ui.verdict).to_contain_text("Same bits")
        assert ui.sent[-1]["date"] == "2024-02-29"
        assert "date" not in ui.ask("And today?")


def test_shades_follow_the_legend_in_order_of_lightness_and_stay_readable(visit, server):
    def set_probabilities(chunks):
        for chunk, probability in zip(chunks, [0.91, 0.89, 0.31, 0.29, 0.09], strict=True):
            entry_of(chunk)["logprob"] = math.log(probability)

    def colours(selector, name):
        read = "(all, name) => all.map((x) => getComputedStyle(x)[name])"
        return ui.page.locator(selector).evaluate_all(read, name)

    def luminance(colour):  # as WCAG has it, with the 0.05 that its contrast adds
        rgb = np.array(re.findall(r"\d+", colour), float) / 255
        linear = np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
        return linear @ [0.2126, 0.7152, 0.0722] + 0.05

    server.says(*"abcde")
    ui = visit(server.url)
    tamper(ui.page, set_probabilities)
    ui.fill(max_tokens=5)
    ui.ask("Hi")
    ranges = ui.page.locator("#legend li").all_text_contents()
    assert ranges == ["≥ 90%", "≥ 60%", "≥ 30%", "≥ 10%", "< 10%"]
    for scheme in ("light", "dark"):
        ui.page.emulate_media(color_scheme=scheme)
        shades = colours(".token", "backgroundColor")
        assert shades == colours("#legend li", "backgroundColor")
        levels, ink = list(map(luminance, shades)), luminance(colours(".token", "color")[0])
        assert levels == sorted(set(levels), reverse=scheme == "light")
        assert min(max(level / ink, ink / level) for level in levels) >= 4.5


def test_stop_cancels_the_request_and_what_came_can_be_run_again(visit, server):
    server.says(*"abcdef")
    ui = visit(server.url)
    server.puppet.allow(1)
    ui.send("Hi")
    expect(ui.tokens).to_have_text(["a"])
    server.puppet.allow(2)
    expect(ui.tokens).to_have_text(["a", "b", "c"])
    expect(ui.answer.locator(".speed")).to_contain_text("tokens/s")
    ui.button("Stop").click()
    expect(ui.answer.locator(".ending")).to_have_text("stopped")
    eventually(lambda: server.service.num_queued == 0)
    server.puppet.allow(None)
    ui.button("Run again").click()
    expect(ui.verdict).to_have_text("Same bits 3 tokens and every logprob.")


def test_an_answer_that_fails_keeps_what_came(visit, server):
    ui, messages = visit(server.url), [{"role": "user", "content": "Hi"}]
    server.says(*"abcdef")
    ui.fill(max_tokens=6)
    whole = server.post(CHAT, messages=messages, max_tokens=1, return_token_ids=True)
    server.puppet.failing_prompt = whole.json()["prompt_token_ids"]
    assert ui.ask("Hi")["messages"] == messages
    expect(ui.error).to_contain_text("NaN")
    assert (ui.texts(".content"), ui.texts(".ending")) == (["ab"], ["failed"])

    tamper(ui.page, list.pop)
    ui.ask("More")
    expect(ui.error).to_have_text("The connection was lost before the answer ended.")


@pytest.mark.parametrize("name", ["thinking", "harmony"])
def test_reasoning_stands_apart_and_all_output_stays_text(visit, tmp_path, name):
    thought, text = "a plan, <i>final</i>\n\nand analysis", f"{HTML}\n\ufeffé 🐔 日本"
    turns = [says(name, text=text, reasoning=thought), says(name, text="Two.")]
    if name == "harmony":  # the server joins two messages with a line break that no token spells
        turns[0] = turns[0].replace(
            "\n\n", "\n<|end|><|start|>assistant<|channel|>analysis<|message|>"
        )
    ids = list(map(chat_in(name).ids, turns))
    with serve_script(save_tokenizer(name, tmp_path), ids, served_model_name=HTML) as server:
        ui = visit(server.url)
        expect(ui.page.locator("#model")).to_have_text(HTML)
        expect(
            ui.page.get_by_label("Chat", exact=True)
        ).to_be_checked()  # harmony needs no template
        ui.ask(HTML)
        assert ui.texts(".question, .tokens") == [HTML, thought, text]
        coloured = thought.replace("\n\n", "\n") if name == "harmony" else thought
        assert "".join(ui.texts(".reasoning .token")) == coloured
        assert ui.tokens.all_text_contents()[-7:] == ["é", " ", "🐔", " ", "日", "本", ""]
        expect(ui.page.locator("body :is(img[src=x], script, i, .tokens b)")).to_have_count(0)

        ui.answer.locator(".reasoning .token").first.hover()
        assert ui.card.locator("th").all_text_contents() == ["a"]
        ui.tokens.get_by_text("🐔").hover()
        assert ui.card.locator("th").all_text_contents() == [r"\xf0", r"\x9f", r"\x90", r"\x94"]

        said = {"role": "assistant", "content": text, "reasoning_content": thought}
        asked = [{"role": "user", "content": content} for content in (HTML, "And?")]
        assert ui.ask("And?")["messages"] == [asked[0], said, asked[1]]
        assert ui.texts(".content") == ["Two."]
        expect(ui.answer.locator(".reasoning")).to_be_hidden()
        ui.button("Clear").click()
        assert ui.ask("And?")["messages"] == asked[1:]


def test_a_model_with_no_template_completes_on_a_phone(visit, model_copy):
    tiny.edit_json(model_copy / "tokenizer_config.json", chat_template=None)
    with serve(model_copy) as server:
        size = {"width": 320, "height": 568}
        ui = visit(server.url, viewport=size, has_touch=True, is_mobile=True)
        expect(ui.page.get_by_text("no chat template")).to_be_visible()
        expect(ui.page.get_by_label("Completion", exact=True)).to_be_checked()
        server.says("w" * 60 + "🐔", tiny.EOS)
        assert ui.ask("Once")["prompt"] == "Once"
        assert ui.texts(".content") == ["Once" + "w" * 60 + "🐔"]
        ui.tokens.get_by_text("🐔").tap()
        expect(ui.card.locator(".chosen th")).to_have_text([r"\xf0", r"\x9f", r"\x90", r"\x94"])
        box = ui.card.bounding_box()
        assert 0 <= box["x"] <= size["width"] - box["width"]
        last = ui.card.locator("tr").last.bounding_box()
        assert 0 <= box["y"] < last["y"] + last["height"] <= size["height"]

        ui.button("Settings").tap()
        expect(ui.page.get_by_label("Temperature")).to_be_visible()
        expect(ui.card).to_be_hidden()
        widths = ui.page.locator("html, #scroller").evaluate_all("x => x.map(y => y.scrollWidth)")
        assert widths == [size["width"]] * 2


@contextlib.contextmanager
def proxy_to(server, prefix):
    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            data = self.rfile.read(int(self.headers.get("content-length", 0)))
            path = self.path.removeprefix(prefix)
            options = {"headers": dict(self.headers), "data": data, "allow_redirects": False}
            response = server.request(self.command, path, **options)
            self.send_response_only(response.status_code)
            for name in response.headers.keys() - {"transfer-encoding"}:
                self.send_header(name, response.headers[name])
            self.end_headers()
            self.wfile.write(response.content)

        do_GET = do_POST = relay  # noqa: N815

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}{prefix}"
        finally:
            proxy.shutdown()


@pytest.fixture(scope="module")
def locked(tiny_model):
    with serve(tiny_model("llama"), api_key=KEY) as opened:
        yield opened


def test_behind_a_prefix_it_asks_for_the_key_and_keeps_it_in_memory(visit, locked):
    locked.says("Yes", tiny.EOS)
    with proxy_to(locked, "/a/prefix") as url:
        ui = visit(url, refusals=[401, 401, 401])
        dialog, field = ui.page.get_by_role("dialog"), ui.page.locator("#key")
        field.fill("wrong")
        field.press("Enter")
        expect(dialog).to_contain_text("That is not this server’s key.")
        field.fill(f" {KEY} ")
        field.press("Enter")
        expect(dialog).to_be_hidden()
        ui.draft.fill("Hi")
        ui.draft.press("Enter")
        expect(ui.answer).to_have_attribute("aria-busy", "false")
        assert ui.texts(".content") == ["Yes"]
        stored = ui.page.evaluate("({...localStorage, ...sessionStorage})")
        assert stored == {"lockstep.draft.chat": ""}
        assert (ui.page.url, ui.page.context.cookies()) == (url + "/ui/", [])
        ui.page.reload()
        expect(dialog).to_be_visible()


def test_only_the_pages_own_files_are_open(locked):
    page = locked.get("/ui")
    policy = page.headers["content-security-policy"]
    assert (page.status_code, "default-src 'none'" in policy, "unsafe" in policy) == (
        200,
        True,
        False,
    )
    assert locked.request("HEAD", "/ui/main.js").status_code == 200
    for method, path in [("POST", "/ui/"), ("GET", "/ui/routes.py"), ("GET", "/ui/..%2Finfo")]:
        assert locked.request(method, path).status_code == 401
    assert locked.get("/ui/server").status_code == 401
    key = {"authorization": f"Bearer {KEY}"}
    assert locked.get("/ui/other.js", headers=key).status_code == 404


def test_an_image_is_attached_removed_sent_and_kept_for_the_next_turn(visit, tiny_vlm):
    files = [saved(draw(seed=seed)) for seed in (0, 1)]
    with serve(tiny_vlm("qwen3-vl")) as server:
        ui = visit(server.url)
        with ui.page.expect_file_chooser() as chooser:
            ui.button("Image").click()
        chooser.value.set_files(
            [{"name": "a.png", "mimeType": "image/png", "buffer": x} for x in files]
        )
        ui.button("Remove this image").click()
        ui.fill(max_tokens=3, seed=1)
        (question,) = ui.ask("What is it?")["messages"]
        assert question["content"] == [
            {"type": "image_url", "image_url": {"url": data_url(files[0])}},
            {"type": "text", "text": "What is it?"},
        ]
        expect(ui.answer.locator("img")).to_have_js_property("naturalWidth", 83)
        expect(ui.page.locator("#images")).to_be_hidden()
        first, _, last = ui.ask("And?")["messages"]
        assert (first, last["content"]) == (question, "And?")
