"""The machine's own Chromium, under Playwright."""

import contextlib
import os
import shutil

from playwright.sync_api import sync_playwright

_NAMES = ("chromium", "chromium-browser", "google-chrome")


@contextlib.contextmanager
def chromium():
    """While it is open, this thread cannot run an event loop of its own."""
    named = os.environ.get("LOCKSTEP_CHROMIUM")
    path = next(filter(None, map(shutil.which, [named] if named else _NAMES)), None)
    if path is None:
        raise RuntimeError(
            "Chromium was not found: `apt-get install --no-install-recommends chromium`, "
            "or set LOCKSTEP_CHROMIUM to its path"
        )
    with sync_playwright() as playwright:
        # Playwright's own flags already turn off updates, sync and other background traffic.
        flags = ["--disable-gpu", "--disable-quic"]
        with playwright.chromium.launch(executable_path=path, args=flags) as browser:
            yield browser
