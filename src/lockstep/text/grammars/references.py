"""Finds the schema that a $ref points to, within the same document."""

import re
from urllib.parse import unquote

from lockstep.base.checks import shown
from lockstep.text.grammars.grammar import Schema

Path = tuple[str, ...]


class References:
    def __init__(self, root: Schema) -> None:
        self._root = root
        declared = root.get("$schema") if isinstance(root, dict) else None
        old = re.search(r"draft-0(\d)", str(declared))
        self.draft = int(old[1]) if old else 2020

    def resolve(self, origin: Path, reference: object) -> tuple[Path, Schema] | str:
        """Returns the place and the schema for a $ref at `origin`, or else why there is none."""
        if any(map(self._starts_resource, self._along(origin)[1:])):
            return "Lockstep cannot follow a $ref within an inner $id"
        start, *steps = unquote(str(reference)).split("/")
        path = tuple(step.replace("~1", "/").replace("~0", "~") for step in steps)
        *_, target = values = self._along(path)
        if start == "#" and len(values) > len(path) and isinstance(target, bool | dict):
            return path, target
        return f"$ref must be a pointer like '#/$defs/name' to a schema: {shown(reference)}"

    def _along(self, path: Path) -> list[object]:
        """Returns the root and each value on the way, for as far as the path exists."""
        values: list[object] = [self._root]
        for step in path:
            match values[-1]:
                case dict() as named if step in named:
                    values.append(named[step])
                case list() as items if re.fullmatch("[0-9]{1,9}", step) and int(step) < len(items):
                    values.append(items[int(step)])
                case _:
                    break
        return values

    def _starts_resource(self, value: object) -> bool:
        """Returns whether this schema's $id makes it the root for the pointers in it."""
        key = "id" if self.draft <= 4 else "$id"
        name = value.get(key) if isinstance(value, dict) else None
        return isinstance(name, str) and name[:1] not in ("", "#")
