"""`/v1/chat/completions`."""

from typing import Any, get_args

from lockstep.api.answers import Part
from lockstep.api.requests import Conventions
from lockstep.checks import Checker
from lockstep.errors import RequestError
from lockstep.server.batches import check_counts, choice_readers
from lockstep.server.bodies import Json, Unbuilt, refuse_unbuilt
from lockstep.server.errors import invalid
from lockstep.server.exchange import Exchange
from lockstep.server.openai.answering import Answer
from lockstep.server.openai.common import (
    UNBUILT,
    check_alternatives,
    check_model,
    sampling_params,
    token_text,
)
from lockstep.server.openai.schemas import (
    Alternative,
    ChatBody,
    ChatChoice,
    ChatLogprobs,
    ChatToken,
    Role,
)
from lockstep.server.responses import finite
from lockstep.server.service import Service
from lockstep.text.chat import Ending, Message

_UNBUILT: Unbuilt = UNBUILT | {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "store": (False,),
    "echo": (False,),
    "add_special_tokens": (False,),
    "chat_template_kwargs": ({},),
    "documents": ([],),
    **dict.fromkeys(["audio", "web_search_options", "moderation", "chat_template"], ()),
}
_UNBUILT_IN_MESSAGES: Unbuilt = {
    "tool_calls": ([],),
    "function_call": (),
    "tool_call_id": (),
    "audio": (),
}
# The text-generation package sends these in every chat request, as nulls if they are not set.
_TEXT_GENERATION_KEYS = {"repetition_penalty", "logit_bias", "top_logprobs", "tools", "tool_choice"}

_check = Checker(RequestError)


def is_from_text_generation(values: Json) -> bool:
    return values.get("model") == "tgi" and values.keys() >= _TEXT_GENERATION_KEYS


def read_conversation(service: Service, values: Json) -> tuple[ChatBody, list[Message], Ending]:
    body = ChatBody.read(values)
    check_model(service, body.model)
    refuse_unbuilt(values, _UNBUILT | {"best_of": (1, body.n)})
    if body.continue_final_message and body.add_generation_prompt:
        raise invalid("continue_final_message and add_generation_prompt rule each other out")
    ending: Ending = "closed" if body.add_generation_prompt is False else "new turn"
    knows_developer = "developer" in (service.model.chat_template.source or "")
    messages: list[Message] = []
    for index, message in enumerate(_check.items("messages", body.messages)):
        if not isinstance(message, dict):
            raise _check.refuse(f"messages[{index}]", "an object with role and content", message)
        refuse_unbuilt(message, _UNBUILT_IN_MESSAGES)
        role = _check.choice(f"messages[{index}].role", message.get("role"), get_args(Role))
        # Templates ask whether a key is there, so one with nothing in it must not be.
        kept = {key: value for key, value in message.items() if value not in (None, [])}
        messages.append(
            kept | {"role": "system"} if role == "developer" and not knows_developer else kept
        )
    return body, messages, "open" if body.continue_final_message else ending


class ChatCompletionAnswer(Answer):
    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, exchange: Exchange, values: Json) -> None:
        service = self._service = exchange.service
        body, messages, ending = read_conversation(service, values)
        check_alternatives(service, "top_logprobs", body.top_logprobs)
        if body.top_logprobs and not body.logprobs:
            raise invalid("top_logprobs needs logprobs to be true", "top_logprobs")
        max_tokens = body.max_tokens
        if body.max_completion_tokens is not None:
            max_tokens = _check.integer("max_completion_tokens", body.max_completion_tokens, 0)
        params = sampling_params(service, body, max_tokens=max_tokens, logprobs=body.top_logprobs)
        check_counts(service.settings, 1, params.n)
        conventions = Conventions(cache_salt=exchange.cache_salt(body.cache_salt))
        prompt = service.builder.chat_ids(messages, ending)
        super().__init__(exchange, body, choice_readers(exchange, [prompt], params, conventions))
        self._body = body
        # That client needs a role in every delta, which OpenAI's would join, and fails on [DONE].
        self._is_text_generation = is_from_text_generation(values)
        self.ends_with_done = not self._is_text_generation

    def choice(self, index: int, part: Part) -> ChatChoice:
        message: dict[str, Any] = {"content": part.text}
        if part.is_first:
            message = {"role": "assistant", **message}
        if self._is_text_generation:
            message |= {"role": "assistant", "tool_calls": None}
        choice = ChatChoice(index=index, logprobs=None, finish_reason=part.finish_reason)
        choice["delta" if self.is_streamed else "message"] = message
        if self._body.logprobs:
            choice["logprobs"] = ChatLogprobs(
                content=[
                    ChatToken(
                        **self._describe(token_id, logprob),
                        top_logprobs=[self._describe(*other) for other in alternatives],
                    )
                    for token_id, logprob, alternatives in part.tokens
                ]
            )
        if self._body.return_token_ids:
            choice["token_ids"] = [token.token_id for token in part.tokens]
        return choice

    def extras(self, part: Part) -> Json:
        wanted = self._body.return_token_ids and part.is_first
        return {"prompt_token_ids": part.request.prompt} if wanted else {}

    def _describe(self, token_id: int, logprob: float) -> Alternative:
        data = self._service.token_bytes(token_id)
        return Alternative(token=token_text(data), logprob=finite(logprob), bytes=list(data))
