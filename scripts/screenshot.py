"""Remakes docs/playground.png from a real server. Arguments go to `lockstep serve`.

The manual's picture has `--quantize q8`, and the fonts Inter and JetBrains Mono. Its speeds are not
a benchmark.
"""

import io
import sys
from pathlib import Path

from PIL import Image

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from support.browser import chromium  # noqa: E402
from support.command import started  # noqa: E402

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
QUESTIONS = ["Why is the sky blue? Answer in three sentences.", "And why are sunsets red?"]
SETTINGS = {"System prompt": "You are a science teacher.", "Temperature": "0.7", "Seed": "7"}


def take_screenshot(browser, url):
    page = browser.new_page(viewport={"width": 1120, "height": 720}, device_scale_factor=1.5)
    page.set_default_timeout(300_000)
    page.goto(url + "/ui")
    for label, value in SETTINGS.items():
        page.get_by_label(label).fill(value)
    for question in QUESTIONS:
        page.get_by_label("Message").fill(question)
        page.get_by_role("button", name="Send").click()
    page.locator("article").last.get_by_role("button", name="Run in a batch").click()
    page.get_by_text("Same bits", exact=True).wait_for()
    page.locator(".token.shade-3").first.hover()
    return page.screenshot()


if __name__ == "__main__":
    arguments = [MODEL, "--quantize", "q8", "--port", 0, *sys.argv[1:]]
    with started(*arguments, drains_log=True) as (_, url, _), chromium() as browser:
        image = Image.open(io.BytesIO(take_screenshot(browser, url)))
    small = image.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=30)  # a third of the size
    small.save(ROOT / "docs/playground.png", optimize=True)
