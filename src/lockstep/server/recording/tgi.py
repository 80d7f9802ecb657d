"""The batch format has no place for TGI's routes, so they are recorded as completions."""

import time
from collections.abc import Sequence

from lockstep.api.answers import Part, PartReader
from lockstep.server.bodies import Json
from lockstep.server.exchange import Exchange
from lockstep.server.openai.schemas import CachedTokens, CompletionAnswer, CompletionChoice, Usage
from lockstep.server.recording.entry import Transcript
from lockstep.server.tgi.schemas import GenerateBody
from lockstep.server.tgi.validation import parameters_of
from lockstep.server.wire import encode

_SAME_IN_BODY = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "repetition_penalty",
    "stop",
    "include_stop_str_in_output",
)


def record_as_completion(
    exchange: Exchange, body: GenerateBody, readers: Sequence[PartReader]
) -> None:
    given, request = parameters_of(body), readers[0].request
    # A completion's frequency_penalty has another formula.
    if exchange.service.recorder is None or given.frequency_penalty:
        return
    prompt = body.inputs if given.truncate is None else request.prompt
    completion: Json = {
        "prompt": prompt if len(readers) == 1 else [prompt] * len(readers),
        "max_tokens": request.max_tokens,
        **{name: getattr(readers[0].params, name) for name in _SAME_IN_BODY},
        "response_format": given.grammar,
        **({"model": given.adapter_id} if given.adapter_id else {}),
    }
    exchange.record(
        Transcript(
            "/v1/completions", readers, lambda parts: _answer(exchange, parts), lambda _: completion
        )
    )


def _answer(exchange: Exchange, parts: list[Part]) -> bytes:
    num_prompt_tokens = sum(len(part.request.prompt) for part in parts)
    num_tokens = sum(len(part.tokens) for part in parts)
    answer = CompletionAnswer(
        id=f"cmpl-{exchange.id}",
        object="text_completion",
        created=int(time.time()),
        model=exchange.service.model_name,
        system_fingerprint=exchange.service.model.fingerprint,
        seed=parts[0].request.sampling.seed,
        choices=[
            CompletionChoice(
                index=index,
                text=part.text,
                logprobs=None,
                finish_reason=part.finish_reason,
                seed=part.request.sampling.seed,
            )
            for index, part in enumerate(parts)
        ],
        usage=Usage(
            prompt_tokens=num_prompt_tokens,
            completion_tokens=num_tokens,
            total_tokens=num_prompt_tokens + num_tokens,
            prompt_tokens_details=CachedTokens(
                cached_tokens=sum(part.num_cached_tokens for part in parts)
            ),
        ),
    )
    return encode(answer)
