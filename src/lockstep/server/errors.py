"""The error of a request, which each dialect then writes in its own format."""

import logging
from collections.abc import Mapping

from lockstep.base.errors import (
    BackendLostError,
    CacheTooSmallError,
    ContextError,
    GenerationError,
    RequestError,
)

_log = logging.getLogger("lockstep.server")


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param
        self.headers = dict(headers or {})


def invalid(message: str, param: str | None = None) -> ApiError:
    return ApiError(400, "validation", message, param=param)


def overloaded(limit: str) -> ApiError:
    message = f"the server is at its limit of {limit}"
    return ApiError(429, "overloaded", message, headers={"retry-after": "1"})


def check_limit(name: str, count: int, limit: int, flag: str, param: str | None = None) -> None:
    if count > limit:
        raise invalid(f"{name} is {count}, and this server's limit is {limit} ({flag})", param)


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case ContextError() | CacheTooSmallError():
            return ApiError(400, "context_length_exceeded", str(error))
        case RequestError():
            return invalid(str(error))
        case GenerationError():
            return ApiError(500, "generation", str(error))
        case BackendLostError():
            return ApiError(503, "unavailable", str(error))
        case _:
            _log.error("a request met a bug in Lockstep", exc_info=error)
            return ApiError(500, "internal", "an internal error; the server's log has the details")
