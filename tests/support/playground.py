"""The page at /ui, as a test uses it."""

import json
import re

from playwright.sync_api import expect

from support.batches import CHAT


class Playground:
    def __init__(self, page):
        self.page = page
        self.answer = page.locator("article:visible").last
        self.tokens = self.answer.locator(".content .token")
        self.verdict = self.answer.locator(".verdict")
        self.card = page.get_by_role("tooltip")
        self.error = page.locator("#error")
        self.draft = page.locator("#draft")
        self.scroller = page.locator("#scroller")
        self.sent = []  # the body of each request for an answer
        page.on("request", self._note)

    def _note(self, request):
        if request.url.endswith("/completions"):
            self.sent.append(request.post_data_json)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def field(self, name):
        label = name.replace("_", "-" if name.startswith(("top", "min")) else " ").capitalize()
        return self.page.get_by_label(label, exact=True)

    def fill(self, **fields):
        for name, value in fields.items():
            self.field(name).fill(str(value))

    def switch(self, mode):
        self.page.get_by_label(mode, exact=True).check()

    def settle(self):
        """Waits for two frames, by when the page has seen every change of size or scroll."""
        self.page.evaluate(
            "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
        )

    def send(self, text):
        """Gives the request's body."""
        self.draft.fill(text)
        with self.page.expect_request("**/completions") as sent:
            self.page.locator("#send").click()
        return sent.value.post_data_json

    def ask(self, text):
        body = self.send(text)
        expect(self.answer).to_have_attribute("aria-busy", "false")
        return body

    def texts(self, selector):
        return self.answer.locator(selector).all_text_contents()


def tamper(page, change):
    """From now on, `change` gets the chunks of each chat answer on their way to the page."""

    def relay(route):
        response = route.fetch()
        chunks = [json.loads(x) for x in re.findall(r"^data: (\{.*)$", response.text(), re.M)]
        change(chunks)
        route.fulfill(response=response, body="".join(f"data: {json.dumps(x)}\n\n" for x in chunks))

    page.route("**" + CHAT, relay)
