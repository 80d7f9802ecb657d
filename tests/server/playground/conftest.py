import contextlib
import re

import pytest
from playwright.sync_api import expect

from support.browser import chromium
from support.playground import Playground
from support.serving import PATIENCE


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=1000 * PATIENCE)
    with chromium() as opened:
        yield opened


@pytest.fixture
def visit(browser):
    """Afterwards, checks that the page kept to its server and logged only the given refusals."""

    @contextlib.contextmanager
    def visiting(url, refusals=(), **options):
        urls, errors = [], []
        with browser.new_context(**options) as context:
            context.set_default_timeout(1000 * PATIENCE)
            context.on("request", lambda request: urls.append(request.url))
            context.on("console", lambda message: errors.append(message.text))
            context.on("weberror", lambda error: errors.append(str(error.error)))
            page = context.new_page()
            page.goto(url + "/ui")
            yield Playground(page)
        assert [x for x in urls if not x.startswith(url + "/") or "?" in x] == []
        logged = r"Failed to load resource: (?:the server responded with a status of )?(\S+).*"
        assert [re.sub(logged, r"\1", error) for error in errors] == list(map(str, refusals))

    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(visiting(*args, **options))
