"""Writes Orpheus's ids as a WAV file, through the SNAC codec."""

import io
import logging
import pickle
import textwrap
import wave
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep.base.errors import GenerationError, LockstepError, ModelError, one_line
from lockstep.checkpoint.files import ModelFiles
from lockstep.media import layouts
from lockstep.media.layouts import CODEBOOK_SIZE, CODES_PER_FRAME

# The places in a frame that belong to each of SNAC's levels, from coarse to fine.
_LEVELS = [0], [1, 4], [2, 3, 5, 6]
_STRIDES = [4, 2, 1]
# Decoding takes memory for each frame, so it goes by windows. A sample depends on the codes up to
# 2.5 frames away.
_WINDOW_FRAMES, _MARGIN_FRAMES = 64, 4

_log = logging.getLogger("lockstep")


def speech_prompt(text_ids: Sequence[int]) -> list[int]:
    closing = layouts.END_OF_TEXT, layouts.END_OF_HUMAN, layouts.START_OF_AI
    return [layouts.START_OF_HUMAN, *text_ids, *closing, layouts.START_OF_SPEECH]


def frames_of(token_ids: Iterable[int]) -> NDArray[np.int64]:
    """Returns a row of codes for each whole frame. A code that is out of place is left out."""
    codes: list[int] = []
    num_misplaced = 0
    for token_id in token_ids:
        place, code = divmod(token_id - layouts.FIRST_CODE, CODEBOOK_SIZE)
        if place == len(codes) % CODES_PER_FRAME:
            codes.append(code)
        elif 0 <= place < CODES_PER_FRAME:
            num_misplaced += 1
    if num_misplaced:
        _log.warning(
            "%d audio tokens were out of place in their frame, and left out", num_misplaced
        )
    whole = len(codes) - len(codes) % CODES_PER_FRAME
    return np.array(codes[:whole], np.int64).reshape(-1, CODES_PER_FRAME)


def require_snac() -> None:
    if find_spec("snac") is None:
        raise LockstepError("snac is not installed; install Lockstep with its [speech] extra")


class Speaker:
    def __init__(self, files: ModelFiles) -> None:
        self._codec = _load_codec(files)

    def wav(self, token_ids: Iterable[int]) -> bytes:
        frames = frames_of(token_ids)
        if not len(frames):
            raise GenerationError("the answer has no whole frame of audio")
        buffer = io.BytesIO()
        with wave.open(buffer, "wb") as file:
            file.setnchannels(1)
            file.setsampwidth(2)
            file.setframerate(self._codec.sampling_rate)
            file.writeframes(np.rint(self._samples(frames) * 32767).astype(np.int16).tobytes())
        return buffer.getvalue()

    def _samples(self, frames: NDArray[np.int64]) -> NDArray[np.float32]:
        import torch

        # The codec draws noise from torch's own generator, and threads change the order of sums.
        num_threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            with torch.random.fork_rng(devices=[]), torch.inference_mode():
                torch.default_generator.manual_seed(0)
                starts = range(0, len(frames), _WINDOW_FRAMES)
                return np.concatenate([self._window(frames, start) for start in starts])
        finally:
            torch.set_num_threads(num_threads)

    def _window(self, frames: NDArray[np.int64], start: int) -> NDArray[np.float32]:
        import torch

        before = min(start, _MARGIN_FRAMES)
        seen = frames[start - before : start + _WINDOW_FRAMES + _MARGIN_FRAMES]
        levels = [torch.from_numpy(seen[:, places].reshape(1, -1)) for places in _LEVELS]
        samples: NDArray[np.float32] = self._codec.decode(levels).numpy().reshape(len(seen), -1)
        return samples[before : before + _WINDOW_FRAMES].ravel()


def _load_codec(files: ModelFiles) -> Any:
    import safetensors.torch
    import snac
    import torch

    config_path, config = files.require("config.json"), files.config("config.json")
    codebook_size = config.size("codebook_size", CODEBOOK_SIZE)
    if config.values.get("vq_strides") != _STRIDES or codebook_size != CODEBOOK_SIZE:
        raise ModelError(
            f"{files.name} is not Orpheus's codec, which is SNAC with vq_strides of {_STRIDES} "
            f"and a codebook_size of {CODEBOOK_SIZE}"
        )
    path = files.find("model.safetensors") or files.require("pytorch_model.bin")
    try:
        codec = snac.SNAC.from_config(config_path)
        if path.suffix == ".safetensors":
            weights = safetensors.torch.load_file(path)
        else:  # as it is published. This reader builds tensors and refuses all other objects.
            weights = torch.load(path, map_location="cpu", weights_only=True)
        codec.load_state_dict(weights)
    except pickle.UnpicklingError:
        raise ModelError(f"{path} is damaged, or holds more than tensors") from None
    except Exception as error:  # torch has many kinds for a damaged file
        why = textwrap.shorten(one_line(error), 200)  # it may list every tensor
        raise ModelError(f"cannot load the codec {files.name}: {why}") from None
    return codec.eval()
