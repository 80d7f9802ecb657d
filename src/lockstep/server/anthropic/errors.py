"""Errors in Anthropic's shape."""

from starlette.responses import Response

from lockstep.server.bodies import Json
from lockstep.server.errors import ApiError
from lockstep.server.wire import json_response

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> Json:
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    # Claude Code compacts its conversation when it reads these words.
    opening = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    cause = {"type": _TYPES.get(error.status, usual), "message": opening + error.message}
    return {"type": "error", "error": cause}


def write_error(error: ApiError) -> Response:
    return json_response(error_body(error), error.status, error.headers)
