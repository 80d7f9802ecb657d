"""What the host spends on a token at 256 streams, if the GPU takes no time. It needs no GPU.

The figures are processor time, over the tokens of the answers. They include taking in the prompts.
"""

import argparse
import sys
import time
from collections.abc import Callable

import idle_device
import psutil
from figures import spread
from serving import running
from streams import NUM_OUT, NUM_REQUESTS, random_prompt, stream_all

from lockstep import SamplingParams
from lockstep.api.requests import RequestBuilder
from lockstep.base.options import EngineOptions
from lockstep.loading.starting import Loaded, load_weights, make_engine

LOADS = {
    "greedy": {"temperature": 0},
    "top-p and logprobs": {"temperature": 1, "top_p": 0.9, "logprobs": 1},
}
KV_CACHE_SIZE = "2G"


def step_all(loaded: Loaded, options: EngineOptions, **settings: float) -> float:
    """Returns the seconds for each token that an engine's steps take."""
    engine, builder = make_engine(loaded.backend, options, None), RequestBuilder(loaded.model)
    params = SamplingParams(max_tokens=NUM_OUT, ignore_eos=True, **settings)
    for _ in range(NUM_REQUESTS):
        engine.scheduler.add(*builder.choices(random_prompt(), params))
    started = time.process_time()
    while engine.has_work:
        engine.step()
    return (time.process_time() - started) / (NUM_REQUESTS * NUM_OUT)


def seconds_per_token(processes: list[psutil.Process], work: Callable[[], int]) -> list[float]:
    before = [sum(process.cpu_times()[:2]) for process in processes]
    count = work()
    return [
        (sum(x.cpu_times()[:2]) - old) / count for x, old in zip(processes, before, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    options = EngineOptions.parse({"device": "cuda", "kv_cache_size": KV_CACHE_SIZE})
    loaded = load_weights(arguments.model, options)
    serve = "serve", arguments.model, "--device", "cuda", "--kv-cache-size", KV_CACHE_SIZE
    print(
        "| µs a token | The engine's step | The worker, with that | The server |\n|---|---|---|---|"
    )
    with running(sys.executable, idle_device.__file__, *serve) as url:
        server, worker = psutil.Process().children(recursive=True)
        for name, settings in LOADS.items():
            rounds = [
                (
                    step_all(loaded, options, **settings),
                    *seconds_per_token([worker, server], lambda x=settings: stream_all(url, **x)),
                )
                for _ in range(1 + arguments.rounds)
            ]
            cells = [spread([1e6 * x for x in own[1:]]) for own in zip(*rounds, strict=True)]
            print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
