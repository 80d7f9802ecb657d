"""The bodies of the OpenAI routes. Null stands for the default, and docs/openai.md has those."""

from typing import Any, Literal, NotRequired

from pydantic import SkipValidation
from typing_extensions import TypedDict

from lockstep.api.params import LogprobsMode
from lockstep.server.bodies import Body

Role = Literal["system", "developer", "user", "assistant", "tool"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
# Hints, which agents' libraries send unasked and no open model knows.
Verbosity = Literal["low", "medium", "high"]
Summary = Literal["auto", "concise", "detailed"]


class StreamOptions(Body):
    include_usage: bool | None = None


class ReasoningOptions(Body):
    effort: Effort | None = None
    summary: Summary | None = None
    generate_summary: Summary | None = None


class SamplingBody(Body):
    model: str | None = None
    max_tokens: int | None = None
    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: SkipValidation[dict[str, float] | None] = None
    seed: int | None = None
    stop: SkipValidation[str | list[str] | None] = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    top_k: int | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop_token_ids: SkipValidation[list[int] | None] = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    logprobs_mode: LogprobsMode | None = None
    prompt_logprobs: int | None = None
    cache_salt: str | None = None

    # formats.py reads these.
    response_format: SkipValidation[dict[str, Any] | None] = None
    structured_outputs: SkipValidation[dict[str, Any] | None] = None
    guided_json: SkipValidation[dict[str, Any] | str | None] = None
    guided_regex: SkipValidation[str | None] = None
    guided_choice: SkipValidation[list[str] | None] = None
    guided_grammar: SkipValidation[str | None] = None


class CompletionBody(SamplingBody):
    prompt: SkipValidation[str | list[str] | list[int] | list[list[int]]]
    echo: bool | None = None
    logprobs: int | None = None
    add_special_tokens: bool | None = None


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class ImageUrl(TypedDict):
    url: str
    detail: NotRequired[str]


class ImagePart(TypedDict):
    type: Literal["image_url"]
    image_url: ImageUrl


class CalledFunction(TypedDict):
    name: str
    arguments: str


class CalledCustomTool(TypedDict):
    name: str
    input: str


class ToolCall(TypedDict):
    id: str
    type: Literal["function", "custom"]
    function: NotRequired[CalledFunction]
    custom: NotRequired[CalledCustomTool]


class ChatMessage(TypedDict):
    role: Role
    content: NotRequired[str | list[TextPart | ImagePart] | None]
    refusal: NotRequired[str | None]
    reasoning_content: NotRequired[str | None]
    tool_calls: NotRequired[list[ToolCall] | None]
    tool_call_id: NotRequired[str]


class Function(TypedDict):
    name: str
    description: NotRequired[str]
    parameters: NotRequired[dict[str, Any]]
    strict: NotRequired[bool | None]


class CustomTool(TypedDict):
    name: str
    description: NotRequired[str]
    format: NotRequired[dict[str, Any]]


class ChatTool(TypedDict):
    type: Literal["function", "custom"]
    function: NotRequired[Function]
    custom: NotRequired[CustomTool]


class ChatBody(SamplingBody):
    messages: SkipValidation[list[ChatMessage]]
    max_completion_tokens: int | None = None
    date: str | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    tools: SkipValidation[list[ChatTool] | None] = None
    tool_choice: SkipValidation[str | dict[str, Any] | None] = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    reasoning: ReasoningOptions | None = None
    verbosity: Verbosity | None = None
    chat_template_kwargs: SkipValidation[dict[str, Any] | None] = None


class CachedTokens(TypedDict):
    cached_tokens: int


class ReasoningTokens(TypedDict):
    reasoning_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens
    completion_tokens_details: NotRequired[ReasoningTokens]


class Envelope(TypedDict):
    id: str
    object: str
    created: int
    model: str
    system_fingerprint: str
    seed: int
    date: NotRequired[str]


class RankedToken(TypedDict):
    logprob: float
    rank: int | None  # from 1, if it is among the alternatives
    decoded_token: str


PromptLogprobs = list[dict[str, RankedToken] | None]


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(TypedDict):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length"] | None
    seed: int
    prompt_logprobs: NotRequired[PromptLogprobs]
    prompt_token_ids: NotRequired[list[int]]
    token_ids: NotRequired[list[int]]


class CompletionAnswer(Envelope):
    choices: list[CompletionChoice]
    usage: Usage


class Alternative(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class ChatToken(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(TypedDict):
    content: list[ChatToken]


class ChatChoice(TypedDict):
    index: int
    message: NotRequired[dict[str, Any]]
    delta: NotRequired[dict[str, Any]]
    logprobs: ChatLogprobs | None
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    token_ids: NotRequired[list[int]]


class ChatAnswer(Envelope):
    choices: list[ChatChoice]
    usage: Usage
    prompt_logprobs: NotRequired[PromptLogprobs]
    prompt_token_ids: NotRequired[list[int]]


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    parent: NotRequired[str]  # of an adapter


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]
