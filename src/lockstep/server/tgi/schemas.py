"""The bodies of TGI's routes. docs/protocols.md lists the differences from TGI."""

from typing import Any, Literal, NotRequired

from pydantic import SkipValidation
from typing_extensions import TypedDict

from lockstep.server.bodies import Body

FinishReason = Literal["length", "eos_token", "stop_sequence"]


class GrammarChoice(TypedDict):
    type: Literal["json", "json_object", "json_schema", "regex"]
    value: dict[str, Any] | str


class Parameters(Body):
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    max_new_tokens: int | None = None
    stop: SkipValidation[list[str] | None] = None
    truncate: int | None = None
    seed: int | None = None
    best_of: int | None = None
    top_n_tokens: int | None = None
    details: bool | None = None
    decoder_input_details: bool | None = None
    return_full_text: bool | None = None
    grammar: SkipValidation[GrammarChoice | None] = None
    adapter_id: str | None = None


class GenerateBody(Body):
    inputs: str
    parameters: Parameters | None = None
    cache_salt: str | None = None


class RootBody(GenerateBody):
    stream: bool | None = None


class PrefillToken(TypedDict):
    id: int
    text: str
    logprob: float | None


class Token(PrefillToken):
    special: bool


class SequenceDetails(TypedDict):
    finish_reason: FinishReason
    generated_tokens: int
    seed: int | None
    prefill: list[PrefillToken]
    tokens: list[Token]
    top_tokens: NotRequired[list[list[Token]]]


class OtherSequence(SequenceDetails):
    generated_text: str


class Details(SequenceDetails):
    best_of_sequences: NotRequired[list[OtherSequence]]


class Generated(TypedDict):
    generated_text: str
    details: NotRequired[Details]


class StreamDetails(TypedDict):
    finish_reason: FinishReason
    generated_tokens: int
    seed: int | None
    input_length: int


class Frame(TypedDict):
    index: int
    token: Token
    top_tokens: NotRequired[list[Token]]
    generated_text: str | None
    details: StreamDetails | None


class TokenSpan(TypedDict):
    id: int
    text: str
    start: int
    stop: int


class ChatTokenized(TypedDict):
    tokenize_response: list[TokenSpan]
    templated_text: str


class Info(TypedDict):
    model_id: str
    model_sha: str | None
    model_pipeline_tag: str
    max_concurrent_requests: int
    max_best_of: int
    max_stop_sequences: int
    max_input_tokens: int
    max_total_tokens: int
    validation_workers: int
    max_client_batch_size: int
    router: str
    version: str
    sha: None
    docker_label: None
    system_fingerprint: str
    llguidance_version: str
