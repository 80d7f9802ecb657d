"""Turns each row into a line of a batch: a chat completion, with the row's cells filled in."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from lockstep.api.params import SamplingParams
from lockstep.base.checks import Checker, shown
from lockstep.base.errors import LockstepError, RequestError
from lockstep.tools.batch.lines import CHAT_URL, Line, Problem, record_id
from lockstep.tools.batch.tables.table import Row, Table, text_of

_PLACE = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")
_MAX_LISTED_COLUMNS = 30

_check = Checker(RequestError)


class Question:
    def __init__(
        self,
        prompt: str,
        system: str | None = None,
        options: Mapping[str, Any] | None = None,
        lora: str | None = None,
    ) -> None:
        """`options` are arguments of `SamplingParams`."""
        self._prompt = _check.text("--prompt", prompt)
        self._system = None if system is None else _check.text("--system", system)
        self.columns = list({x[1]: None for x in _PLACE.finditer(prompt) if x[1] is not None})
        if not self.columns:
            raise RequestError("--prompt names no column; write one as {column}")
        params = SamplingParams(**(options := options or {}))
        self._options = {name: getattr(params, name) for name in sorted(options)}
        if (schema := self._options.pop("json_schema", None)) is not None:
            form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
            self._options["response_format"] = form
        if lora is not None:
            self._options["model"] = lora

    def check_columns(self, table: Table, name: object) -> None:
        for column in self.columns:
            if column not in table.columns:
                listed = ", ".join(map(shown, table.columns[:_MAX_LISTED_COLUMNS]))
                raise LockstepError(
                    f"{name} has no column {shown(column)}, only {listed}; a CSV file's first line "
                    "must name its columns, and --prompt takes {{ and }} for plain braces"
                )

    def lines(self, table: Table) -> Iterator[Line]:
        for index, row in enumerate(table.rows(self.columns)):
            body, problem = b"", None
            if (lacked := next((x for x in self.columns if x not in row.cells), None)) is None:
                body = self._body(self._filled(row))
            else:
                message = f"the row has no cell for the column {shown(lacked)}"
                problem = Problem("missing_cell", message, lacked, row.number)
            id = record_id(index, body)
            yield Line(row.number, id, f"row-{index + 1}", CHAT_URL, body, problem)

    def probe(self) -> Line:
        """Returns a short request with the options of every row."""
        return Line(0, "", "", CHAT_URL, self._body("Hi", max_tokens=1, min_tokens=0))

    def _filled(self, row: Row) -> str:
        def fill(place: re.Match[str]) -> str:
            return place[0][0] if place[1] is None else text_of(row.cells[place[1]])

        return _PLACE.sub(fill, self._prompt)

    def _body(self, text: str, **changes: int) -> bytes:
        """Its hash is in the records, so the way to write it must never change."""
        messages = [] if self._system is None else [{"role": "system", "content": self._system}]
        messages.append({"role": "user", "content": text})
        return msgspec.json.encode({"messages": messages, **self._options, **changes})
