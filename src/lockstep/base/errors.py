"""Defines the errors that Lockstep raises. Each message is one line that names the cause."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any


class LockstepError(Exception):
    """The base of all of Lockstep's errors."""


class ModelError(LockstepError):
    """A model is missing, damaged, of an unknown kind or too large."""


class OptionError(LockstepError, ValueError):
    """An engine option is out of range, or does not suit this model or machine."""


class FingerprintError(OptionError):
    """No settings give the model the fingerprint that is wanted."""


class CardError(OptionError):
    """A GPU does not give the bits that it must."""


class IncompleteError(LockstepError):
    """The work came to its end, but a part of it failed or is missing."""


class RequestError(LockstepError, ValueError):
    """A prompt or a sampling option was refused. Nothing of that call has run."""


class ContextError(RequestError):
    """A prompt, or a prompt and its answer, would not fit the context."""


class BackendLostError(LockstepError):
    """A back end or a helper process cannot go on, through no fault of a request."""


class GenerationError(LockstepError):
    """An accepted request failed.

    `results` holds each request's result, or None if it failed. A search's is a list of its beams.
    """

    def __init__(self, message: str, results: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.results = list(results)


class CacheTooSmallError(RequestError, GenerationError):
    """A request fits the model's context, but it or its answer outgrows the KV cache."""


@contextlib.contextmanager
def naming_prompt(index: int, num_prompts: int) -> Iterator[None]:
    """Adds the prompt's index to a RequestError, if there are several prompts."""
    try:
        yield
    except RequestError as error:
        if num_prompts == 1:
            raise
        raise type(error)(f"prompt {index}: {error}") from None


def one_line(error: BaseException) -> str:
    """Returns another library's error as one short line, for the end of one of our messages."""
    text = " ".join(str(error).split()) or type(error).__name__
    # It may quote all of its input, with the cause at either end.
    return text if len(text) <= 600 else f"{text[:300]} ... {text[-200:]}"
