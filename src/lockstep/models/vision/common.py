"""What the models that read images have in common."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

from lockstep.base.errors import ModelError
from lockstep.checkpoint.config import Config
from lockstep.graph.columns import split
from lockstep.graph.graph import Graph, changed
from lockstep.graph.ops import Attend, ImageRows, Input, Linear, Norm, Op, Rope, Rotate
from lockstep.graph.tower import Patches, Tower
from lockstep.graph.weights import single
from lockstep.media.tiling import Tiling
from lockstep.models.rope import make_rope

# More would take a CPU many minutes, since each patch attends to all the others.
MAX_PATCHES = 16384
_FILTERS = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers


class Vision(NamedTuple):
    graph: Graph  # the text model's, with the tower
    tiling: Tiling


class Given(NamedTuple):
    """What a family's `vision` function reads."""

    graph: Graph  # of the text model
    config: Config
    processor: Config
    piece: Callable[[int], str]  # spells a token

    def token(self, key: str, default: int) -> str:
        """Older configs say `index` where newer ones say `id`."""
        older = self.config.count(f"{key}_token_index", default)
        return self.piece(self.config.count(f"{key}_token_id", older))

    def filter(self, default: int) -> str:
        self.processor.require("do_resize", True)
        return _FILTERS[self.processor.size("resample", default, limit=3)]

    def patches(self, side: int) -> Patches:
        settings = self.processor.with_defaults(image_mean=[0.5] * 3, image_std=[0.5] * 3)
        for key, value in ("do_rescale", True), ("rescale_factor", 1 / 255), ("do_normalize", True):
            settings.require(key, value)
        mean, deviation = (tuple(settings.positives(x, 3)) for x in ("image_mean", "image_std"))
        return Patches(side, mean, deviation)


def embed_patches(patches: Patches, module: str, width: int, has_bias: bool = True) -> Op:
    """Projects each patch, and adds the embedding of its position."""
    levels, positions = split(Input(patches.width + width), patches.width, width)
    return positions + Linear(levels, single(module, width, patches.width, has_bias), is_small=True)


def axial_rope(config: Config, head_size: int, theta: float, axes: tuple[int, int]) -> Rope:
    """Returns a RoPE whose first pairs turn by one axis, and whose others turn by the second."""
    settings = config.section("rope_parameters")
    settings.choice("rope_type", ["axial", "default"], "axial")
    plain, theta = Config(config.filename, {}), settings.positive("rope_theta", theta)
    half = make_rope(plain, head_size // 2, head_size, theta, 0).frequencies
    return Rope(half * 2, axes=tuple(axis for axis in axes for _ in half))


def with_tower(
    graph: Graph,
    tower: Tower,
    *,
    axes: Callable[[int], int] | None = None,
    sees_whole: Collection[str] = (),
    filler_id: int = 0,
) -> Graph:
    """Returns a text model that takes a tower's rows. Its arithmetic for text stays as it is.

    The rows replace the embedding. If they are several times as wide, each further part is added
    after one more layer. `axes` says for each of RoPE's pairs whether a token's time, row or
    column turns it. `sees_whole` has "local" or "global", for the layers in which a token of an
    image sees all of that image.
    """
    count, rest = divmod(tower.graph.last.width, graph.embedding.num_inputs)
    inputs = [op.x for op in graph.all(Norm) if op.gains.module.endswith(".input_layernorm")]
    if rest or not 0 < count <= len(inputs):
        raise ModelError("the vision tower's output does not suit the text model")
    new: dict[Op, Op] = {}
    for op in graph.ops:
        own = op.rewired(new)
        if isinstance(own, Rotate) and axes:
            turned = tuple(map(axes, range(len(own.rope.frequencies))))
            own = changed(own, rope=replace(own.rope, axes=turned))
        if isinstance(own, Attend) and ("local" if own.memory.window else "global") in sees_whole:
            own = changed(own, sees_images=True)
        new[op] = ImageRows(own, inputs.index(op), filler_id) if op in inputs[:count] else own
    return replace(graph.ending_in(new[graph.last]), tower=tower)
