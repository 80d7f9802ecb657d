"""Has the tiles of a job's images encoded before it starts, a slice of time in each step.

So a job that runs never waits for the vision tower, and streams go on between the slices.
"""

from collections import OrderedDict
from weakref import WeakValueDictionary

from lockstep.engine.job import Job
from lockstep.engine.plan import Backend, Encoding, Plan, Rows

# Pages are the first cache of an image. This one serves an image that follows other text.
_KEPT_BYTES = 256 << 20

_Key = tuple[bytes, bytes]  # a request's salt, and a tile's digest


class Encodings:
    def __init__(self, keeps: bool) -> None:
        """Unless it `keeps` them, a tile's rows last only while a job has them."""
        self._known: WeakValueDictionary[_Key, Rows] = WeakValueDictionary()
        self._kept: OrderedDict[_Key, Rows] = OrderedDict()  # the least recently used first
        self._spare_bytes = _KEPT_BYTES if keeps else 0
        self.under_way: tuple[Job, Encoding] | None = None

    def supply(self, job: Job, position: int) -> bool:
        """Gives a job the rows that it needs from `position` on. Returns whether it has all."""
        for tile in job.request.tiles:
            if tile.stop <= position or tile.start in job.image_rows:
                continue
            if (rows := self._known.get(key := (job.request.cache_salt, tile.digest))) is None:
                self.under_way = self.under_way or (job, Encoding(tile))
                return False
            job.image_rows[tile.start] = rows
            if key in self._kept:
                self._kept.move_to_end(key)
        return True

    def advance(self, backend: Backend, seconds: float) -> None:
        """Lets the back end go on with the tile that is under way."""
        assert self.under_way
        job, encoding = self.under_way
        encoding.seconds = seconds
        backend.run(Plan([], [], encoding=encoding))
        if (rows := encoding.rows) is not None:
            key, self.under_way = (job.request.cache_salt, encoding.tile.digest), None
            job.image_rows[encoding.tile.start] = self._known[key] = self._kept[key] = rows
            self._spare_bytes -= rows.nbytes
            while self._spare_bytes < 0:
                self._spare_bytes += self._kept.popitem(last=False)[1].nbytes

    def drop(self, request_id: int) -> None:
        if self.under_way and self.under_way[0].request.id == request_id:
            self.under_way = None
