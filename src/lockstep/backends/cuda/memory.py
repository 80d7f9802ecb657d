"""Shares the card's memory out at start-up, so that no step can run out of it."""

import contextlib
from collections.abc import Iterator

import torch

from lockstep.backends.cuda.device import Device
from lockstep.backends.cuda.kernels.launching import IS_INTERPRETED
from lockstep.backends.cuda.team import Team
from lockstep.backends.loaded import LoadedBackend
from lockstep.base.errors import ModelError, OptionError
from lockstep.base.options import EngineOptions
from lockstep.base.sizes import format_size
from lockstep.engine.memory.layout import CacheLayout

# What the driver takes later, for kernels and graphs. The interpreter has none.
_RESERVED_BYTES = 0 if IS_INTERPRETED else 3 << 29
# The default leaves this too: a worker that restarts asks for the same size, and may find less.
_SLACK_BYTES = 1 << 29
_INTERPRETED_CONTEXTS = 4  # its cache is the host's memory, and is all written at the start


def check_weights_fit(num_bytes: int, device: Device) -> None:
    if (needed := num_bytes + _RESERVED_BYTES) > (free := device.free_bytes()):
        raise ModelError(
            f"the model needs at least {format_size(needed)} of memory, and {device.name} has "
            f"{format_size(free)} free; tp shares the weights out among several GPUs"
        )


@contextlib.contextmanager
def refusing_overflow(options: EngineOptions) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise OptionError(
            f"the GPU ran out of memory for the model, steps of {options.max_batch_tokens} tokens "
            "and the KV cache; lower max_batch_tokens or kv_cache_size"
        ) from None


def count_pages(
    own_page_bytes: int,
    num_spare: int,
    layout: CacheLayout,
    context: int,
    options: EngineOptions,
    team: Team,
    beside: LoadedBackend | None,
) -> int:
    """Returns how many pages the KV cache gets. All other memory must have been taken.

    It leaves room for `num_spare` more pages, or for as many again if that is less.
    """
    room = max(0, team.device.free_bytes() - _RESERVED_BYTES) // own_page_bytes
    most: int = min(team.collect(max(room - num_spare, room // 2)))
    page_bytes: int = sum(team.collect(own_page_bytes))
    if beside:
        count = beside.cache.num_pages
    elif options.kv_cache_size is not None:
        if (count := options.kv_cache_size // page_bytes) < (least := layout.count_pages(1)):
            raise OptionError(
                f"kv_cache_size must hold at least one page, which is {least * page_bytes} bytes "
                f"for this model, not {options.kv_cache_size}"
            )
    elif IS_INTERPRETED:
        count = min(most, _INTERPRETED_CONTEXTS * layout.count_pages(context))
    else:
        count = max(most - _SLACK_BYTES // own_page_bytes, most // 2)
        count //= 2 if options.draft_model else 1
    if not 0 < count <= most:
        whose, advice = ("the draft model's", "; lower kv_cache_size") if beside else ("a", "")
        raise OptionError(
            f"{whose} KV cache of {format_size(max(1, count) * page_bytes)} does not fit: "
            f"the GPU has room for {format_size(most * page_bytes)}{advice}"
        )
    return count
