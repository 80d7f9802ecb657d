"""Reads the README and the pages of docs/.

test_docs.py runs each page's Python and shell blocks in order, in an empty folder. One server
stands in for 127.0.0.1:8000, so a `lockstep serve` line is checked only up to the loading of its
model. A comment on the line before a block changes what happens to it:

    <!-- not run: REASON -->   it is not run
    <!-- file: NAME -->        it is saved under that name, for later blocks and for `recipe`
    <!-- tiny model -->        a tiny random model takes the place of SmolLM2

`<!-- flags of other programs: FLAG ... -->`, anywhere in a page, names flags that need not be
Lockstep's.
"""

import functools
import re
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

_LANGUAGES = {"python": "python", "py": "python", "sh": "sh", "bash": "sh", "shell": "sh"}
_COMMENT = re.compile(r"<!--\s*(.*?)\s*-->", re.DOTALL)
_KNOWN_NOTES = re.compile(r"tiny model|(not run|file|flags of other programs): \S.*", re.DOTALL)


class Block(NamedTuple):
    line: int
    language: str | None  # python, sh, or None for data and output
    code: str
    notes: dict[str, str]  # from the comments straight before it

    @property
    def is_run(self):
        return self.language is not None and not self.notes.keys() & {"not run", "file"}


class Page(NamedTuple):
    blocks: list[Block]
    spans: list[str]  # of code, within the prose
    links: list[str]
    anchors: set[str]
    foreign_flags: set[str]


@functools.cache
def read(path):
    page = Page([], [], [], set(), set())
    tokens = MarkdownIt().enable("table").parse(path.read_text())
    notes = {}
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.type == "html_block":
            notes |= _notes_in(token.content)
            page.foreign_flags.update(notes.pop("flags of other programs", "").split())
            continue
        if token.type == "fence":
            language = _LANGUAGES.get(token.info.strip())
            page.blocks.append(Block(token.map[0] + 1, language, token.content, notes))
        else:
            assert not notes, f"{path.name} has {notes} before something that is not a code block"
        notes = {}
        for child in token.children or []:
            if child.type == "code_inline":
                page.spans.append(child.content)
            elif child.type in ("link_open", "image"):
                page.links.append(child.attrs.get("href") or child.attrs["src"])
        if before and before.type == "heading_open":
            page.anchors.add(_anchor("".join(child.content for child in token.children)))
    return page


def _notes_in(html):
    comments = _COMMENT.findall(html)
    assert all(map(_KNOWN_NOTES.fullmatch, comments)), f"an unknown comment in {html}"
    return {name: value for name, _, value in (text.partition(": ") for text in comments)}


def _anchor(heading):
    """As GitHub makes them."""
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def recipe(name):
    """The names that a file of docs/architecture.md defines."""
    blocks = read(ROOT / "docs/architecture.md").blocks
    (code,) = [block.code for block in blocks if block.notes.get("file") == name]
    exec(code, names := {"__name__": "__main__"})
    return names
