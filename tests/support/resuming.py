"""Engines that are objects in this process, and requests to interrupt them in."""

from concurrent.futures import Executor, Future
from dataclasses import replace

import msgspec

from lockstep import SamplingParams
from lockstep.api.requests import Conventions
from lockstep.base.options import EngineOptions
from lockstep.loading.starting import make_engine
from support import tiny
from support.bits import bits

OPTIONS = EngineOptions(speculate="ngram", max_batch_tokens=24, kv_cache_size=1 << 20)


class AtOnce(Executor):
    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future


def every_kind_of_call(builder):
    prompt = builder.prompt_ids(tiny.PROSE[:90])
    free = SamplingParams(max_tokens=25, seed=1, ignore_eos=True)
    penalties = {"frequency_penalty": 1, "presence_penalty": 1, "repetition_penalty": 1.3}
    decaying = Conventions(top_p_decay=0.9, top_p_floor=0.1, share_penalty=2.0)
    return [
        builder.choices(prompt, replace(free, n=3, logprobs=3, prompt_logprobs=2, **penalties)),
        builder.choices(prompt[:9], replace(free, max_tokens=60, logit_bias={70: 100, 71: 96})),
        builder.choices(prompt[:7], replace(free, top_p=0.9, logit_bias={5: 3.0}), decaying),
        builder.choices(
            prompt[:5], SamplingParams(seed=2, min_tokens=9, logit_bias={tiny.END: 99})
        ),
        builder.choices(prompt[:8], SamplingParams(seed=3, n=2, regex="([a-z]{2,4} ){8}")),
        builder.choices(prompt, SamplingParams(max_tokens=0, prompt_logprobs=2)),
        [builder.beam_search(prompt[:20], 3, 1.0, replace(free, max_tokens=6))],
    ]


def over_the_wire(message, shape):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=shape)


def answers(updates):
    """For each request: its tokens, its prompt's scores, and last how it ended."""
    joined, ended = {}, set()
    for update in updates:
        assert update.request_id not in ended
        parts = joined.setdefault(update.request_id, [])
        parts += [*update.prompt_scores, *update.tokens, *update.hypotheses]
        if update.is_final:
            parts.append(update.error or update.finish_reason)
            ended.add(update.request_id)
    return {id: bits(parts) for id, parts in joined.items()}


def undisturbed(loaded, calls):
    """Straight from an engine."""
    engine, updates = make_engine(loaded.backend, OPTIONS, None), []
    for call in calls:
        engine.scheduler.add(*call)
    while engine.has_work:
        updates += engine.step()
    return answers(updates)
