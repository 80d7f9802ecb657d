"""Describes one generated sequence as TGI does, token by token."""

from lockstep.api.answers import Part
from lockstep.engine.request import Request, TokenScore
from lockstep.server.service import Service
from lockstep.server.tgi.schemas import (
    FinishReason,
    Frame,
    PrefillToken,
    SequenceDetails,
    StreamDetails,
    Token,
)
from lockstep.server.wire import finite
from lockstep.text.detokenizer import Utf8Decoder


class SequenceWriter:
    def __init__(self, service: Service, request: Request, *, is_sampled: bool) -> None:
        self._service = service
        self._token_bytes = service.token_bytes
        self._request = request
        special_ids = service.model.tokenizer.special_token_ids
        self._special_ids = special_ids | {*request.sampling.stop_token_ids}
        self._seed = request.sampling.seed if is_sampled else None
        self._decoder = Utf8Decoder(errors="replace")
        self._text = ""
        self._num_tokens = self._num_characters = 0

    def details(self, whole: Part) -> SequenceDetails:
        tokens = self._tokens(whole)
        details = SequenceDetails(
            finish_reason=self._finish_reason(whole),
            generated_tokens=len(tokens),
            seed=self._seed,
            prefill=self._prefill(whole),
            tokens=tokens,
        )
        if self._request.sampling.num_alternatives:
            details["top_tokens"] = [self._top_tokens(score) for score in whole.tokens]
        return details

    def frames(self, part: Part, prefix: str, with_details: bool) -> list[Frame]:
        """Returns a frame for each token. The last one has `prefix` and the whole text."""
        frames = []
        first = self._num_tokens + 1
        for offset, token in enumerate(self._tokens(part)):
            frame = Frame(index=first + offset, token=token, generated_text=None, details=None)
            if self._request.sampling.num_alternatives:
                frame["top_tokens"] = self._top_tokens(part.tokens[offset])
            frames.append(frame)
        if part.finish_reason is not None:
            frames[-1]["generated_text"] = prefix + self._text
            if with_details:
                frames[-1]["details"] = StreamDetails(
                    finish_reason=self._finish_reason(part),
                    generated_tokens=self._num_tokens,
                    seed=self._seed,
                    input_length=len(self._request.prompt),
                )
        return frames

    def _tokens(self, part: Part) -> list[Token]:
        """Describes a part's tokens. The texts of those that are not special join to the answer."""
        self._text += part.text
        tokens = []
        for index, (token_id, logprob, _) in enumerate(part.tokens, 1):
            token = self._token(token_id, logprob)
            if not token["special"]:
                token["text"] = self._decoder.decode(self._token_bytes(token_id))
                if part.finish_reason is not None and index == len(part.tokens):
                    token["text"] = self._text[self._num_characters :]
                self._num_characters += len(token["text"])
            tokens.append(token)
        self._num_tokens += len(tokens)
        return tokens

    def _top_tokens(self, score: TokenScore) -> list[Token]:
        return [self._token(*alternative) for alternative in score.alternatives]

    def _token(self, token_id: int, logprob: float) -> Token:
        special = token_id in self._special_ids
        return Token(
            id=token_id, text=self._alone(token_id), logprob=finite(logprob), special=special
        )

    def _prefill(self, whole: Part) -> list[PrefillToken]:
        if self._request.num_prompt_alternatives is None:
            return []
        logprobs = [None, *(finite(score.logprob) for score in whole.prompt_scores)]
        return [
            PrefillToken(id=token_id, text=self._alone(token_id), logprob=logprob)
            for token_id, logprob in zip(self._request.prompt, logprobs, strict=True)
        ]

    def _alone(self, token_id: int) -> str:
        return self._token_bytes(token_id).decode(errors="replace")

    def _finish_reason(self, last: Part) -> FinishReason:
        if self._num_tokens == self._request.max_tokens:  # TGI checks the length first
            return "length"
        is_eos = last.tokens[-1].token_id in self._service.model.eos_token_ids
        return "eos_token" if is_eos else "stop_sequence"
