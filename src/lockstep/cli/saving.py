"""`lockstep generate --output` saves an answer as a picture or speech."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from lockstep import LLM, Completion, SamplingParams
from lockstep.api.answers import ChoiceReader
from lockstep.base.disk_cache import DiskCache
from lockstep.base.errors import LockstepError, OptionError, RequestError, one_line
from lockstep.base.progress import progress_bar
from lockstep.checkpoint.files import open_model
from lockstep.cli.options import open_llm
from lockstep.cli.output import note, print_json
from lockstep.loading.blueprint import loading
from lockstep.media.picture import Painter
from lockstep.media.speech import Speaker, require_snac, speech_prompt


class Job(NamedTuple):
    """What to ask the model for, and how the answer's ids become the file's bytes."""

    prompt: list[int]
    params: SamplingParams
    encode: Callable[[list[int]], bytes]


def save_answer(
    path: Path,
    name: str,
    engine: dict[str, Any],
    codec: str,
    prompt: str | list[int],
    params: SamplingParams,
    *,
    as_json: bool,
) -> None:
    _check_path(path)
    if params.n > 1:
        raise RequestError("a file holds one answer, so leave out --n")
    if is_speech := path.suffix.lower() == ".wav":
        require_snac()
    with open_llm(name, engine) as llm:
        if is_speech:
            job = _job_for_speech(llm, name, codec, prompt, params)
        else:
            job = _job_for_picture(llm, name, engine.get("revision"), prompt, params)
        answer = _answer_with_progress(llm, job)
    # The ids and the seed are printed first, so the answer can be had again if saving fails.
    if as_json:
        print_json(answer)
    is_cut = is_speech and answer.finish_reason == "length"
    ending = ", ended by the length limit" if is_cut else ""
    note(f"[{len(answer.token_ids)} tokens, seed {answer.seed}{ending}]")
    data = job.encode(answer.token_ids)
    try:
        _write_whole(path, data)
    except OSError as error:
        raise LockstepError(f"cannot write {path}: {one_line(error)}") from None


def _write_whole(path: Path, data: bytes) -> None:
    """Writes a file atomically, so that a failure or Ctrl-C leaves an earlier one as it was."""
    if path.exists() and not path.is_file():  # such as a pipe, which must stay one
        path.write_bytes(data)
        return
    target = Path(os.path.realpath(path))  # a link stays a link
    temporary = target.with_name(f".lockstep-{secrets.token_hex(8)}")
    try:
        with temporary.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, temporary)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _check_path(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".wav"):
        raise OptionError(f"--output must end in .png or .wav, and {path} does not")
    if path.is_dir():
        raise OptionError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise OptionError(f"cannot write {path}: there is no folder {path.parent}")
    needed = [path] if path.exists() else []
    if path.is_file() or not needed:  # the temporary file goes into the same folder
        needed.append(Path(os.path.realpath(path)).parent)
    if not all(os.access(x, os.W_OK) for x in needed):
        raise OptionError(f"cannot write {path}: permission denied")


def _job_for_picture(
    llm: LLM, name: str, revision: str | None, prompt: str | list[int], params: SamplingParams
) -> Job:
    model = llm._model
    if model.modalities.layout != "imagegpt":
        raise OptionError(f"a .png needs an ImageGPT model, and {name} is not one")
    if prompt and isinstance(prompt, str):
        raise RequestError(
            "ImageGPT takes no text: leave out the prompt, or give pixels with --ids"
        )
    if params.max_tokens is not None or params.stop or params.stop_token_ids:
        raise RequestError("a picture ends with its last pixel, so leave out limits and stops")
    start_id = model.vocab_size - 1
    with loading(name):
        painter = Painter(open_model(name, revision and model.commit, DiskCache()), start_id)
    first, *given = prompt if isinstance(prompt, list) else [start_id]
    num_pixels = painter.height * painter.width
    if first != start_id or start_id in given or len(given) >= num_pixels:
        raise RequestError(
            f"a picture's prompt is the id {start_id}, and then fewer than {num_pixels} pixels"
        )
    if num_pixels >= model.max_context:
        raise OptionError(
            f"{painter.width}x{painter.height} pixels and the start token "
            f"do not fit the context of {model.max_context}"
        )
    params = replace(params, max_tokens=num_pixels - len(given))
    return Job([first, *given], params, lambda ids: painter.png([*given, *ids]))


def _job_for_speech(
    llm: LLM, name: str, codec: str, prompt: str | list[int], params: SamplingParams
) -> Job:
    if llm._model.modalities.layout != "orpheus":
        raise OptionError(f"a .wav needs a model with Orpheus's layout, and {name} lacks it")
    if isinstance(prompt, str):
        if not prompt.strip():
            raise RequestError("the prompt is empty, so there is nothing to say")
        prompt = speech_prompt(llm.tokenize(prompt))
    with loading(codec):
        speaker = Speaker(files := open_model(codec, None, DiskCache()))
        files.remember()
    return Job(prompt, params, speaker.wav)


def _answer_with_progress(llm: LLM, job: Job) -> Completion:
    pieces = []
    with progress_bar("Generating", job.params.max_tokens) as advance:
        for piece in llm.stream(job.prompt, job.params):
            pieces.append(piece)
            advance(len(piece.token_ids))
    return ChoiceReader.join(pieces)
