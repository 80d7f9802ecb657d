"""Cuts results up and joins them, with one `Take` however often that is done."""

from bisect import bisect_left
from itertools import accumulate, pairwise

from lockstep.graph.ops import Op, Take

Piece = tuple[Op, range]


def take(x: Op, *runs: range) -> Op:
    """Returns those runs of columns, side by side."""
    pieces = []
    for run in runs:
        start = 0
        for source, columns in _pieces_of(x):
            if own := run[bisect_left(run, start) : bisect_left(run, start + len(columns))]:
                pieces.append((source, columns[own.start - start : own.stop - start : own.step]))
            start += len(columns)
    return _from_pieces(pieces)


def split(x: Op, *widths: int) -> list[Op]:
    """Returns runs of those widths, from the first column on."""
    return [take(x, range(*ends)) for ends in pairwise(accumulate(widths, initial=0))]


def join(*parts: Op) -> Op:
    return _from_pieces([piece for part in parts for piece in _pieces_of(part)])


def _pieces_of(x: Op) -> list[Piece]:
    if isinstance(x, Take):
        return [(x.sources[index], columns) for index, columns in x.pieces]
    return [(x, range(x.width))]


def _from_pieces(pieces: list[Piece]) -> Op:
    """Merges the pieces that adjoin, so that a result which is joined again is itself."""
    merged = pieces[:1]
    for source, columns in pieces[1:]:
        last, before = merged[-1]
        if source is last and before.step == columns.step == 1 and before.stop == columns.start:
            merged[-1] = source, range(before.start, columns.stop)
        else:
            merged.append((source, columns))
    sources = tuple(dict.fromkeys(source for source, _ in merged))
    if merged == [(sources[0], range(sources[0].width))]:
        return sources[0]
    return Take(sources, tuple((sources.index(source), columns) for source, columns in merged))
