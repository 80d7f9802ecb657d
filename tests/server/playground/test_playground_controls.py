"""The playground under a mouse, a finger and a keyboard, in large windows and small ones."""

import itertools

import pytest
from playwright.sync_api import expect

from support.serving import eventually

SMALL = [{"width": 375, "height": 553}, {"width": 720, "height": 340}]
LINES = ["a", "\n"] * 30
small_windows = pytest.mark.parametrize("size", SMALL, ids=["upright", "sideways"])


def middle_of(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def click_slowly_twice(ui, name, between, count):
    """The second click comes once the first has had its effect. `count` 2 makes it a double."""
    ui.page.mouse.click(*middle_of(ui.button(name)))
    between()
    ui.page.mouse.down(click_count=count)
    ui.page.mouse.up(click_count=count)
    ui.settle()


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(("mode", "send"), [("Chat", "Send"), ("Completion", "Continue")])
def test_a_second_click_does_not_undo_send_or_stop(visit, server, mode, send, count):
    server.says(*"abcdef")
    ui = visit(server.url)
    ui.switch(mode)
    ui.draft.fill("Hi")
    server.puppet.allow(1)
    click_slowly_twice(ui, send, lambda: expect(ui.tokens).to_have_text(["a"]), count)
    server.puppet.allow(1)
    expect(ui.tokens).to_have_text(["a", "b"])

    ui.draft.fill("More")
    ending = ui.answer.locator(".ending")
    click_slowly_twice(ui, "Stop", lambda: expect(ending).to_have_text("stopped"), count)
    assert (ui.page.locator("article").count(), ui.draft.input_value()) == (1, "More")


def test_a_double_click_or_a_held_key_is_one_action(visit, server):
    def has_ended():
        expect(ui.answer).to_have_attribute("aria-busy", "false")

    ui = visit(server.url, viewport=SMALL[0])
    ui.button("Settings").dblclick()
    assert ui.field("max_tokens").is_visible()
    ui.fill(max_tokens=1)
    ui.switch("Completion")
    ui.draft.fill("Once")
    click_slowly_twice(ui, "Continue", has_ended, 2)
    assert ui.page.locator("article").count() == 1
    for count, control in enumerate([ui.draft, ui.button("Continue")], 2):
        control.focus()
        ui.page.keyboard.down("Enter")
        has_ended()
        ui.page.keyboard.down("Enter")  # which is a repeat
        ui.page.keyboard.up("Enter")
        assert ui.page.locator("article").count() == count


def test_a_second_enter_does_not_undo_send_or_stop(visit, server):
    server.says(*"abcdef")
    ui = visit(server.url)
    ui.switch("Completion")
    server.puppet.allow(1)
    ui.send("Once")
    expect(ui.tokens).to_have_text(["a"])
    ui.page.keyboard.press("Enter")
    server.puppet.allow(1)
    expect(ui.tokens).to_have_text(["a", "b"])
    ui.button("Stop").press("Enter")
    expect(ui.answer.locator(".ending")).to_have_text("stopped")
    ui.page.keyboard.press("Enter")
    assert ui.page.locator("article").count() == 1


def test_the_modes_are_independent(visit, server):
    server.says(*"abcdef")
    ui = visit(server.url)
    ui.fill(max_tokens=6)
    server.puppet.allow(1)
    ui.send("Hi")
    expect(ui.tokens).to_have_text(["a"])
    ui.draft.fill("Next")

    ui.switch("Completion")
    assert (ui.draft.input_value(), ui.button("Stop").is_visible()) == ("", False)
    ui.button("Clear").click()
    ui.send("Once")
    eventually(lambda: server.service.num_queued == 2)
    ui.button("Stop").click()
    eventually(lambda: server.service.num_queued == 1)
    server.puppet.allow(None)

    ui.switch("Chat")
    expect(ui.tokens).to_have_text(list("abcdef"))
    assert ui.draft.input_value() == "Next"
    ui.button("Clear").click()
    ui.switch("Completion")
    assert ui.draft.input_value() == "Once"


def test_a_refusal_goes_back_to_the_mode_that_asked(visit, server):
    ui, held = visit(server.url, refusals=[429]), []
    ui.page.route("**/completions", lambda route: held.append(route))
    ui.send("Hi")
    ui.switch("Completion")
    ui.draft.fill("Once")
    eventually(lambda: ui.settle() or held)
    held[0].fulfill(status=429)
    expect(ui.page.locator("article")).to_have_count(0)
    assert (ui.draft.input_value(), ui.error.text_content()) == ("Once", "")
    ui.switch("Chat")
    assert (ui.draft.input_value(), "busy" in ui.error.text_content()) == ("Hi", True)


def test_a_reload_keeps_the_mode_the_drafts_and_the_settings(visit, server):
    ui = visit(server.url)
    settings = {"system_prompt": "Be <b>brief</b>.", "top_p": "0.90", "max_tokens": "2"}
    ui.fill(**settings, alternatives="")
    ui.ask("Hi")
    (seed,) = ui.texts(".seed button")
    ui.button(seed).click()
    ui.draft.fill("Two\nlines")
    ui.switch("Completion")
    ui.draft.fill("Once")

    ui.page.reload()
    expect(ui.page.locator("#fingerprint")).to_have_text(server.model.fingerprint)
    assert ui.page.get_by_label("Completion", exact=True).is_checked()
    assert ui.draft.input_value() == "Once"
    ui.switch("Chat")
    assert ui.draft.input_value() == "Two\nlines"
    settings |= {"seed": seed, "alternatives": ""}
    assert {name: ui.field(name).input_value() for name in settings} == settings


def test_it_works_where_the_browser_allows_no_storage(visit, server):
    ui = visit(server.url)
    ui.page.add_init_script(
        "Object.defineProperty(window, 'sessionStorage', {get() { throw new Error('denied'); }})"
    )
    ui.page.reload()
    ui.fill(max_tokens=2)
    assert ui.ask("Hi")["max_tokens"] == 2


def test_the_card_is_for_the_pointer_or_the_focus_whichever_moved_last(visit, server):
    ids = server.says(*("w" * 150 + "\n") * 4)
    ui = visit(server.url, viewport={"width": 820, "height": 340})
    ui.fill(max_tokens=len(ids))
    ui.ask("Hi")
    ui.tokens.first.focus()
    ui.tokens.nth(10).hover()
    expect(ui.tokens.nth(10)).to_have_attribute("aria-describedby", "inspector")

    has_noticed = "([x, y]) => document.elementFromPoint(x, y).matches(':hover')"
    inspected, (x, y) = ui.page.locator(".token[aria-describedby]"), middle_of(ui.scroller)
    passed_under = 0
    for offset, key in itertools.product([0, 10, 20], ["End", "Home"]):  # some are between lines
        ui.page.mouse.move(x, y + offset)
        ui.page.keyboard.press(key)
        eventually(lambda at=(x, y + offset): ui.page.evaluate(has_noticed, at))
        ui.settle()
        passed_under += ui.page.locator(".token:hover").count()
        assert inspected.evaluate_all("x => x.map((y) => y === document.activeElement)") == [True]
        assert ui.card.is_visible()
    assert passed_under > 0
    ui.tokens.nth(20).hover()
    expect(ui.tokens.nth(20)).to_have_attribute("aria-describedby", "inspector")


def is_in_reach(locator):
    """Whether it is whole in the window, with nothing over it."""
    return locator.evaluate("""(x) => {
        const { left, right, top, bottom } = x.getBoundingClientRect();
        const at = (y) => document.elementFromPoint((left + right) / 2, y);
        return [top + 2, bottom - 2].every((y) => x.contains(at(y)));
    }""")


@small_windows
def test_send_and_the_settings_are_in_reach_in_a_small_window(visit, server, size):
    ui = visit(server.url, viewport=size, has_touch=True, is_mobile=True)
    ui.button("Settings").tap()
    ui.draft.fill("A line of text.\n" * 200)
    assert is_in_reach(ui.button("Send"))
    ui.button("Send").tap()
    expect(ui.error).to_contain_text("too long")
    assert is_in_reach(ui.button("Send"))
    for name in ["alternatives", "seed"]:
        ui.field(name).tap()
        assert is_in_reach(ui.field(name))
        assert is_in_reach(ui.button("Send"))
    assert ui.page.evaluate("document.documentElement.scrollWidth") == size["width"]


@small_windows
@pytest.mark.parametrize("means", ["wheel", "keys", "finger"])
def test_every_alternative_is_in_reach_in_a_small_window(visit, server, size, means):
    def swipe():
        x, y = middle_of(ui.card)
        touch = ui.page.context.new_cdp_session(ui.page)
        for kind, distance in [("touchStart", 0), ("touchMove", 30), ("touchMove", 60)]:
            points = [{"x": x, "y": y - distance}]
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    def is_shown(row):
        card, box = ui.card.bounding_box(), row.bounding_box()
        bottom = min(card["y"] + card["height"], size["height"])
        return max(card["y"], 0) <= box["y"] <= bottom - box["height"]

    server.says(*"abcdef")
    ui = visit(server.url, has_touch=means == "finger")
    ui.fill(alternatives=20, max_tokens=6)
    ui.ask("Hi")
    ui.page.set_viewport_size(size)
    ui.settle()
    token, rows = ui.tokens.nth(2), ui.card.locator("tr")
    inspect, scroll = {
        "wheel": (token.hover, lambda: ui.page.mouse.wheel(0, 200)),
        "keys": (token.focus, lambda: ui.page.keyboard.press("ArrowDown")),
        "finger": (token.tap, swipe),
    }[means]
    inspect()
    expect(rows.nth(19)).to_be_attached()
    assert [is_shown(rows.first), is_in_reach(token), is_in_reach(ui.button("Send"))] == [True] * 3
    if means == "wheel":
        (x, y), box = middle_of(token), ui.card.bounding_box()
        nearest = (
            min(max(x, box["x"] + 10), box["x"] + box["width"] - 10),
            min(max(y, box["y"] + 10), box["y"] + box["height"] - 10),
        )
        ui.page.mouse.move(*nearest, steps=10)
    eventually(lambda: scroll() or ui.settle() or is_shown(rows.last))
    expect(token).to_have_attribute("aria-describedby", "inspector")


def distance_from_the_end(ui):
    ui.settle()
    return ui.scroller.evaluate("x => x.scrollHeight - x.clientHeight - x.scrollTop")


def test_the_view_follows_whatever_takes_room_until_the_reader_scrolls_away(visit, server):
    def write(count):
        before = ui.tokens.count()
        server.puppet.allow(count)
        expect(ui.tokens).to_have_count(before + count)

    server.says(*LINES * 2)
    ui = visit(server.url, viewport={"width": 500, "height": 700})
    server.puppet.allow(0)
    ui.send("Hi")
    write(len(LINES))
    for change in [
        lambda: ui.draft.fill("one\ntwo\nthree\nfour"),
        lambda: ui.draft.fill(""),
        lambda: ui.button("Settings").click(),
        lambda: ui.page.set_viewport_size({"width": 500, "height": 600}),
        lambda: (ui.switch("Completion"), ui.settle(), ui.switch("Chat")),
    ]:
        change()
        write(4)
        assert distance_from_the_end(ui) <= 1

    ui.scroller.evaluate("x => x.scrollTop = 100")
    ui.draft.fill("one\ntwo\nthree\nfour")
    for mode in ["Completion", "Chat"]:
        ui.switch(mode)
        ui.settle()
    write(4)
    ui.settle()
    assert ui.scroller.evaluate("x => x.scrollTop") == 100
