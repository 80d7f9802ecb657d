"""The stream's messages in both directions, and a batch's two files."""

import json
from pathlib import Path

import msgspec

from fuzz.outcomes import outcome_of
from lockstep.runtime.stream.chunks import read_frame
from lockstep.server.errors import ApiError
from lockstep.server.stream.messages import read_heading, read_values
from lockstep.tools.batch.input import open_input
from lockstep.tools.batch.lines import count_lines, read_lines
from lockstep.tools.batch.output import open_output

_BATCH = Path(__file__).parents[1] / "data" / "batch-v1"
_SUBMISSION = {
    "version": 1,
    "type": "submit",
    "id": 7,
    "prompt": [{"role": "user", "content": "x" * 40}, 300, -200, 2**40],
    "params": {"stop": ["a"] * 17, "top_p": 0.5, "seed": None},
}
_ENTRY = {"id": 1, "seq": 0, "kind": "text", "tokens": [5, 6], "logprobs": [-0.5, -1.0]}
_ENTRY |= {"alternatives": [[[5, -0.5]], [[6, -1.0]]], "prompt_scores": [[3, -2.0, [[4, -1.0]]]]}
_MAX_DEPTH, _MAX_VALUES, _MAX_LINE_BYTES = 3, 50, 400


def stream_request(choose, _):
    """What is counted without building any value agrees with what is then built."""
    data = _packed(choose, _SUBMISSION)

    def read():
        read_heading(data)
        sizes = []
        depth, count = _shape(read_values(data, 1000, 10**6, sizes.append))
        assert sizes[0] > len(data) + 8 * count
        try:
            read_values(data, _MAX_DEPTH, _MAX_VALUES, sizes.append)
        except ApiError:
            # A key that is repeated counts, and is then dropped.
            is_whole = len(msgspec.msgpack.encode(msgspec.msgpack.decode(data))) == len(data)
            assert depth > _MAX_DEPTH or count > _MAX_VALUES or not is_whole
            raise
        assert (depth <= _MAX_DEPTH, count <= _MAX_VALUES) == (True, True)

    return outcome_of(read)


def stream_frame(choose, _):
    data = _packed(choose, {"version": 1, "entries": [_ENTRY]})

    def read():
        for chunk in read_frame(data)[1]:
            arrays = chunk.tokens, chunk.logprobs, chunk.top_tokens, chunk.top_logprobs
            assert len(set(map(len, arrays))) == 1

    return outcome_of(read)


def batch_input(choose, place):
    """Each line that is not blank gives a request or a problem, however the file was saved."""
    lines = (_BATCH / "in.jsonl").read_bytes().splitlines()
    request = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"n": 1}}
    lines.insert(choose.below(len(lines)), json.dumps(choose.changed(request)).encode())
    data = choose.damaged(b"\n".join(lines))
    path, readings = place.empty_folder() / "in.jsonl", []

    def read(saved):
        path.write_bytes(saved)
        with open_input(path) as file:
            readings.append(list(read_lines(file, _MAX_LINE_BYTES)))
            assert count_lines(file, _MAX_LINE_BYTES) == len(readings[-1])

    if outcome_of(lambda: read(data)) == "refused" or json.detect_encoding(data) != "utf-8":
        return "refused"
    numbers = [number for number, text in enumerate(data.split(b"\n"), 1) if text.strip()]
    assert [line.number for line in readings[0]] == numbers
    good = [line for line in readings[0] if line.problem is None]
    assert len({line.custom_id for line in good}) == len(good)
    assert all(line.url and line.body for line in good)
    if data.isascii():
        encodings = ["utf-16-be", "utf-32-be", "utf-32-le"]
        # In UTF-16LE, a mark and a NUL are FF FE 00 00, which no reader can tell from the mark of
        # UTF-32LE. No request starts with a NUL, so UTF-32 is the right guess.
        encodings += [] if data.startswith(b"\0") else ["utf-16-le"]
        read(f"\ufeff{data.decode()}".encode(choose.of(encodings)))
        assert readings[1] == readings[0]
    return "read" if any(line.problem is None for line in readings[0]) else "refused"


def batch_output(choose, place):
    """A refused output is left as it was, and any other loses at most its torn last record."""
    data = choose.damaged((_BATCH / "out.jsonl").read_bytes())
    (path := place.empty_folder() / "out.jsonl").write_bytes(data)

    def resume():
        with open_input(_BATCH / "in.jsonl") as source, open_output(path, source.path) as output:
            left = list(output.skip_answered(read_lines(source, 10**6), "in.jsonl"))
            assert output.num_records + len(left) == count_lines(source, 10**6)
            if output.origin is not None:
                output.begin(output.origin)

    outcome = outcome_of(resume)
    allowed = (
        [data] if outcome == "refused" else [data, data + b"\n", data[: data.rfind(b"\n") + 1]]
    )
    assert path.read_bytes() in allowed
    return outcome


def _packed(choose, message):
    try:
        data = msgspec.msgpack.encode(choose.changed(message))
    except (OverflowError, UnicodeEncodeError):  # MessagePack cannot hold it
        data = msgspec.msgpack.encode(message)
    return choose.damaged(data) if choose.below(2) else data


def _shape(value):
    """Its depth, and the number of values in it."""
    if not isinstance(value, dict | list | tuple):
        return 0, 1
    inner = list(map(_shape, [*value, *value.values()] if isinstance(value, dict) else value))
    return 1 + max((depth for depth, _ in inner), default=0), 1 + sum(n for _, n in inner)
