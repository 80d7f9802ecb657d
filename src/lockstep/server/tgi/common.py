"""TGI's errors, and its limit on a prompt."""

from starlette.responses import Response

from lockstep.server.bodies import Json
from lockstep.server.errors import ApiError
from lockstep.server.service import Service
from lockstep.server.wire import STREAM_HEADERS, events, json_response


def max_input_tokens(service: Service, context: int) -> int:
    room = context - 1
    return min(room, service.settings.max_input_tokens or room)


def error_frame(error: ApiError) -> bytes:
    return events([_translate(error)[1]])


def write_error(error: ApiError) -> Response:
    status, body = _translate(error)
    return json_response(body, status, error.headers)


def write_stream_error(error: ApiError) -> Response:
    """Returns the error as an event with status 200, which is where TGI's clients look for it."""
    return Response(error_frame(error), 200, STREAM_HEADERS | error.headers, "text/event-stream")


def _translate(error: ApiError) -> tuple[int, Json]:
    status, kind, message = error.status, error.code, error.message
    match kind:
        case "validation" | "context_length_exceeded":
            status, kind, message = 422, "validation", f"Input validation error: {message}"
        case "generation":
            status, message = 424, f"Request failed during generation: {message}"
        case "overloaded":
            message = "Model is overloaded"
        case "unavailable":
            kind, message = "incomplete_generation", f"Incomplete generation: {message}"
    return status, {"error": message, "error_type": kind}
