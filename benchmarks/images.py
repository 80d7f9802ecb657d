"""Seconds to the first token of a question about a photo, beside llama-server, both over HTTP.

Every photo is new, so no cache helps. llama.cpp gets the setting that was fastest in a trial.
"""

import argparse
import base64
import contextlib
import io
import itertools
import sys
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import requests
from figures import spread
from llama_cpp import SETTINGS, LlamaCpp
from PIL import Image
from serving import running

from lockstep.base.machine import default_num_threads

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# llama.cpp's kind of file, and Lockstep's flags for the same precision.
PRECISIONS = {"bf16": (), "q8_0": ("--quantize", "q8")}
CONTEXT = 2048

_seeds = itertools.count()


class Timing(NamedTuple):
    seconds: float
    num_prompt_tokens: int


def new_photo(width: int, height: int) -> str:
    """Returns a JPEG's data URL. Its colours are smooth, so that its size is like a photo's."""
    coarse = np.random.RandomState(next(_seeds)).randint(0, 256, (height // 8, width // 8, 3))
    image = Image.fromarray(coarse.astype(np.uint8)).resize((width, height))
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def first_token(url: str, photo: str) -> Timing:
    image = {"type": "image_url", "image_url": {"url": photo}}
    content = [image, {"type": "text", "text": "What is in this photo?"}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0}
    time.sleep(0.3)  # until the last engine's threads have stopped spinning
    started = time.perf_counter()
    response = requests.post(f"{url}/v1/chat/completions", json=body, timeout=600)
    response.raise_for_status()
    return Timing(time.perf_counter() - started, response.json()["usage"]["prompt_tokens"])


def compare(arguments: argparse.Namespace, kind: str) -> None:
    model, size = arguments.model, arguments.size
    peer = LlamaCpp(arguments.llama_cpp, model, kind, default_num_threads())
    projector = "--mmproj", str(peer.projector(model, kind))
    with contextlib.ExitStack() as stack:
        serve = sys.executable, "-m", "lockstep", "serve", model, *PRECISIONS[kind]
        commands = [serve, *(peer.server_command(1, (*projector, *x), CONTEXT) for x in SETTINGS)]
        ours, *theirs = (stack.enter_context(running(*command)) for command in commands)
        # Lockstep loads its tower for the first image.
        trial = {url: first_token(url, new_photo(*size)) for url in (ours, *theirs)}
        urls = ours, min(theirs, key=trial.__getitem__)
        photos = (new_photo(*size) for _ in range(arguments.rounds))
        rounds = [[first_token(url, photo).seconds for url in urls] for photo in photos]
    cells = [
        kind,
        " and ".join(str(trial[url].num_prompt_tokens) for url in urls),
        f"{trial[ours].seconds:.2f}",
        *(f"{median(column):.2f}" for column in zip(*rounds, strict=True)),
        " ".join(SETTINGS[theirs.index(urls[1])]),
        spread([other / own for own, other in rounds]),
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source, built in build/")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--size", type=int, nargs=2, default=(1024, 768), metavar=("W", "H"))
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    titles = "Prompt tokens | Lockstep's first image | Lockstep | llama.cpp | Its setting"
    print(f"| Precision | {titles} | Times as fast |\n|---|---|--:|--:|--:|---|---|")
    for kind in arguments.precisions:
        compare(arguments, kind)


if __name__ == "__main__":
    main()
