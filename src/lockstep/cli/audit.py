"""`lockstep audit` checks logged answers against the model."""

import contextlib
import json
import signal
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lockstep.cli.options import ENGINE_FLAGS, Model, with_flags
from lockstep.cli.server_flags import LINE_LIMIT_FLAGS, SERVER_FLAGS
from lockstep.cli.status import Status

if TYPE_CHECKING:
    from lockstep.tools.audit.findings import Finding, Verdict

# Each verdict's words in the summary, and its exit status. The lowest that is not 0 counts.
_VERDICTS: dict["Verdict", tuple[str, Status]] = {
    "confirmed": ("confirmed", Status.OK),
    "partial": ("confirmed as far as they got", Status.OK),
    "differs": ("not as the model answers", Status.DIFFERS),
    "other_fingerprint": ("with another fingerprint", Status.OTHER_FINGERPRINT),
    "unchecked": ("unchecked", Status.INCOMPLETE),
    "no_answer": ("with no answer", Status.INCOMPLETE),
    "no_request": ("with no request", Status.INCOMPLETE),
    "failed": ("logged as errors", Status.INCOMPLETE),
    "torn": ("torn", Status.OK),
}


@with_flags("engine", ENGINE_FLAGS)
@with_flags("limits", LINE_LIMIT_FLAGS | {"step_timeout": SERVER_FLAGS["step_timeout"]})
def audit(
    model: Model,
    source: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="One request on each line.")],
    log: Annotated[Path, typer.Argument(metavar="OUT.jsonl", help="Their answers, in any order.")],
    *,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a line of JSON for each request, then a summary.")
    ] = False,
    limits: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Confirm logged answers exactly. It names the first token that the model would not give."""
    import msgspec

    from lockstep.tools.audit.running import run_audit

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    counts: Counter[Verdict] = Counter()
    num_tokens = 0
    with contextlib.closing(run_audit(model, source, log, limits | engine)) as findings:
        for finding in findings:
            counts[finding.verdict] += 1
            num_tokens += finding.num_tokens
            if as_json:
                print(json.dumps(msgspec.to_builtins(finding)), flush=True)
            elif finding.verdict not in ("confirmed", "partial", "failed"):
                print(_describe(finding), flush=True)
    if as_json:
        summary = {verdict: counts[verdict] for verdict in _VERDICTS}
        print(json.dumps({"summary": summary, "num_tokens": num_tokens}))
    else:
        print(_sum_up(counts, num_tokens))
    raise typer.Exit(_status(counts))


def _describe(finding: "Finding") -> str:
    numbers = {"IN": finding.in_line, "OUT": finding.out_line}
    place = " ".join(f"{name}:{number}" for name, number in numbers.items() if number)
    name = "" if finding.custom_id is None else f" {finding.custom_id!r:.80}"
    return f"{place}{name} {finding.verdict}: {finding.message}"


def _sum_up(counts: "Counter[Verdict]", num_tokens: int) -> str:
    parts = [
        f"{counts[verdict]} {words}"
        for verdict, (words, _) in _VERDICTS.items()
        if counts[verdict] or verdict == "confirmed"
    ]
    return f"Of {counts.total()}: {', '.join(parts)}. Tokens confirmed: {num_tokens}."


def _status(counts: "Counter[Verdict]") -> Status:
    """Returns the exit status. An audit that confirms nothing does not pass."""
    passed = Status.OK if counts["confirmed"] or counts["partial"] else Status.INCOMPLETE
    return min(filter(None, (_VERDICTS[verdict][1] for verdict in counts)), default=passed)
