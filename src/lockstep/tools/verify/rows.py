"""Gives each axis its verdict. It is "same" only if the axis was really exercised."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from lockstep.base.errors import LockstepError
from lockstep.tools.verify.answers import Comparison, Pair, compare

Verdict = Literal["same", "different", "not exercised", "not applicable", "failed"]


class NotApplicableError(LockstepError):
    """This machine, model or server does not have what an axis is about."""


class Trial(NamedTuple):
    pairs: Sequence[Pair]
    evidence: str  # what was seen to happen, or not to
    is_exercised: bool


@dataclass(frozen=True)
class Row:
    axis: str
    verdict: Verdict
    evidence: str
    comparison: Comparison = field(default_factory=Comparison)


class Verification(Protocol):
    @property
    def facts(self) -> dict[str, str]:
        """Returns the facts that say what is being verified."""

    @property
    def identity(self) -> dict[str, str]:
        """Returns what to compare between machines, once the rows are done."""

    def rows(self) -> Iterator[Row]: ...


def judge(axis: str, attempt: Callable[[], Trial]) -> Row:
    try:
        trial = attempt()
    except NotApplicableError as why:
        return Row(axis, "not applicable", str(why))
    except LockstepError as error:
        return Row(axis, "failed", str(error))
    except Exception as error:  # a faulty engine may raise anything, and other axes still count
        return Row(axis, "failed", repr(error))
    comparison = compare(trial.pairs)
    if comparison.num_differing:
        return Row(axis, "different", trial.evidence, comparison)
    if not trial.is_exercised:
        return Row(axis, "not exercised", trial.evidence, comparison)
    if not any(answer.text or answer.tokens for answer, _ in trial.pairs):
        return Row(axis, "not exercised", "every answer was empty", comparison)
    return Row(axis, "same", trial.evidence, comparison)


def overall(rows: Sequence[Row]) -> Verdict:
    verdicts = {row.verdict for row in rows}
    if "different" in verdicts:
        return "different"
    return "same" if "same" in verdicts and "failed" not in verdicts else "failed"
