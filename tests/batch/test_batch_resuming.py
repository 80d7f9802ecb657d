"""`lockstep batch` goes on with its own output, and leaves any other as it is."""

import contextlib
import functools
import os
import re
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from lockstep import LockstepError
from lockstep.loading.starting import load_weights, start_here
from lockstep.tools.batch import answering
from lockstep.tools.batch.running import run_batch, run_here
from support.batches import CHAT, DATE, LONG, command, line, mixed_lines, read, run, write
from support.serving import eventually

SAMPLE = Path(__file__).parents[1] / "data" / "batch-v1"
LINES = mixed_lines(12)


class Batch:
    """A finished one."""

    def __init__(self, model, folder):
        self.model, self.source, self.target = model, folder / "in.jsonl", folder / "out.jsonl"
        write(self.source, LINES)
        self.run(date=DATE, default_seed=3)
        self.whole = self.target.read_bytes()

    def run(self, **flags):
        return run_batch(str(self.model), self.source, self.target, flags)

    def refuses(self, cause, **flags):
        before = self.target.read_bytes()
        with pytest.raises(LockstepError, match=cause):
            self.run(**flags)
        assert self.target.read_bytes() == before


@pytest.fixture
def batch(tiny_model, tmp_path, monkeypatch):
    def start(name, options, *_):  # a thread is quicker to start than a process
        return start_here(functools.partial(load_weights, name), options)

    monkeypatch.setattr(answering, "start_in_worker", start)
    return Batch(tiny_model("llama"), tmp_path)


def test_kills_of_the_command_and_of_its_worker_change_no_byte(batch):
    lines = mixed_lines(80)
    write(batch.source, lines)
    batch.run()
    whole = batch.target.read_bytes()
    batch.target.write_bytes(b"")
    arguments = batch.model, batch.source, batch.target, "--seed", 3, "--threads", 1

    @contextlib.contextmanager
    def begun(num_lines):
        """Once it has written something. It is far from its end, since a long line comes last."""
        write(batch.source, [*lines[:num_lines], LONG])
        size = batch.target.stat().st_size
        with subprocess.Popen(command(*arguments), stderr=subprocess.PIPE) as process:
            try:
                eventually(lambda: batch.target.stat().st_size > size)
                yield process
            finally:
                process.kill()

    with begun(20) as process:
        process.send_signal(signal.SIGSTOP)  # so that only the second run could change the file
        os.waitpid(process.pid, os.WUNTRACED)
        batch.refuses("another run is writing")
        process.send_signal(signal.SIGCONT)
        (worker,) = psutil.Process(process.pid).children()
        worker.kill()
        assert b"starting another" in process.stderr.readline()
        eventually(lambda: batch.target.read_bytes().count(b"\n") == 20)
        process.terminate()
        assert process.wait() == 143
    for num_lines, number, status in [(40, signal.SIGINT, 130), (60, signal.SIGKILL, -9)]:
        with begun(num_lines) as process:
            process.send_signal(number)
            # The worker has that pipe too, so its end shows that no process is left.
            assert (process.wait(), process.stderr.read().strip()) == (status, b"")
    write(batch.source, lines)
    assert (run(*arguments)[0], batch.target.read_bytes()) == (5, whole)  # some are bad


def test_a_write_that_fails_gives_one_line_and_the_next_run_goes_on(batch):
    batch.target.write_bytes(b"")
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (3000, 3000))
    status, words = run(batch.model, batch.source, batch.target, "--seed", 3, preexec_fn=limit)
    assert (status, words) == (1, f"error: cannot write {batch.target}: File too large\n")
    assert batch.target.read_bytes() == batch.whole[:3000]
    batch.run()
    assert batch.target.read_bytes() == batch.whole


def test_it_goes_on_from_any_byte_with_the_seed_and_date_that_it_began_with(batch):
    end = batch.whole.index(b"\n", len(batch.whole) // 2)
    cuts = [batch.whole[:size] for size in (end - 1, end, end + 1, end + 2, end + 60, -1)]
    for cut in [*cuts, cuts[-2] + bytes(99), cuts[2] + bytes(99), batch.whole]:
        batch.target.write_bytes(cut)
        summary = batch.run()
        assert batch.target.read_bytes() == batch.whole
        assert (summary.num_records, summary.num_errors, summary.first_error.line) == (12, 1, 10)
    assert summary.num_earlier == 12


def test_answered_lines_are_kept_and_added_lines_are_answered(batch):
    edited = batch.whole.replace(b'"created":0', b'"created":1').replace(b"\n", b"\r\n")
    batch.target.write_bytes(edited)
    batch.source.write_bytes("\r\n\r\n".join([*LINES, line("new", prompt="A")]).encode())
    assert batch.run()[:2] == (13, 12)
    assert batch.target.read_bytes().startswith(edited)
    assert read(batch.target)[-1]["custom_id"] == "new"


def test_a_template_sees_the_day_on_which_the_output_was_begun(batch, tmp_path):
    template = tmp_path / "template"
    template.write_text("{{ strftime_now('%F %T') }} {{ messages[0].content }}")
    batch.target.unlink()
    lines = [
        line(id, CHAT, messages=[{"role": "user", "content": "Hi"}], max_tokens=1) for id in "ab"
    ]
    for count, flags in [(1, {"date": DATE}), (2, {})]:
        write(batch.source, lines[:count])
        batch.run(chat_template=template, **flags)
    assert [x["response"]["body"]["date"] for x in read(batch.target)] == [DATE] * 2


@pytest.mark.parametrize("size", [-20, None], ids=["torn", "finished"])
def test_an_output_of_other_settings_is_refused(batch, tiny_model, size):
    batch.target.write_bytes(batch.whole[:size])
    batch.refuses("its seed is 3, and this one is 4; leave out --seed", default_seed=4)
    batch.refuses(f"its date is {DATE}, and this one is 2020-01-01", date="2020-01-01")
    batch.refuses("its model is .*, and this one is other", served_model_name="other")
    batch.refuses("its max_context is 700, and this one is 600", max_context=600)
    batch.refuses("with --activations bf16 --kv-dtype f16, so leave out --kv-d", kv_dtype="f32")
    batch.model = tiny_model("gpt2")
    batch.refuses("cannot go on with .* they differ in the config and the weights")


def test_it_goes_on_with_its_settings_and_its_context(batch):
    batch.target.unlink()
    batch.run(date=DATE, quantize="q8", kv_dtype="f32", max_context=300)
    whole = batch.target.read_bytes()
    batch.target.write_bytes(whole[: len(whole) // 2])
    batch.run()
    assert batch.target.read_bytes() == whole


def test_a_small_kv_cache_gives_each_line_the_same_bytes_or_a_refusal(batch):
    write(batch.source, [*LINES, line("open", prompt=[5] * 300, max_tokens=None, min_tokens=30)])
    batch.target.unlink()
    batch.run(kv_cache_size="200KiB", date=DATE, default_seed=3)
    assert batch.target.read_bytes().startswith(batch.whole)
    assert "--max-context 320" in read(batch.target)[-1]["error"]["message"]


def test_an_output_of_errors_alone_is_begun_again(batch):
    errors = [text for text in batch.whole.splitlines(True) if b'"error":null' not in text]
    batch.target.write_bytes(b"".join(errors))
    batch.run(date=DATE, default_seed=3)
    assert (len(errors), batch.target.read_bytes()) == (1, batch.whole)


DISTURBANCES = {
    "input emptied": lambda batch: batch.source.write_bytes(b""),
    "input overwritten": lambda batch: write(batch.source, LINES[::-1] * 2),
    "output removed": lambda batch: batch.target.unlink(),
    "output emptied": lambda batch: batch.target.write_bytes(b""),
}


@pytest.mark.parametrize("chunk_bytes", [100, 1 << 20])
@pytest.mark.parametrize("what", DISTURBANCES)
def test_a_file_that_changes_in_mid_run_is_an_error_and_spoils_nothing(
    batch, monkeypatch, what, chunk_bytes
):
    def disturbed(job, lines):
        with run_here(job, lines) as (origin, records):

            def later():
                yield next(records)
                DISTURBANCES[what](batch)
                yield from records

            yield origin, later()

    monkeypatch.setattr("lockstep.tools.batch.input._CHUNK_BYTES", chunk_bytes)
    monkeypatch.setattr("lockstep.tools.batch.running.MAX_QUEUED", 1)
    flags, runner = {"date": DATE, "default_seed": 3}, contextlib.contextmanager(disturbed)
    batch.target.unlink()
    with pytest.raises(LockstepError, match="changed while it was being"):
        run_batch(str(batch.model), batch.source, batch.target, flags, runner)
    write(batch.source, LINES)
    batch.run(**flags)
    assert batch.target.read_bytes() == batch.whole


def test_a_limit_that_changes_which_lines_are_read_is_named(batch):
    batch.refuses("give the earlier --max-body-size", max_body_size=200)
    batch.target.unlink()
    batch.run(max_body_size=200)
    batch.refuses("give the earlier --max-body-size")


def test_an_output_of_another_input_is_refused_before_any_model_is_loaded(batch):
    batch.model = "/no/such/model"
    for lines, cause in [
        (["", LINES[0], LINES[1].replace("few", "two")], "its line 2 does not answer line 3 of"),
        (LINES[::-1], "its line 1 does not answer line 1 of"),
        (LINES[:-1], "it has more records than .* has requests"),
    ]:
        write(batch.source, lines)
        batch.refuses(cause)


def test_a_file_that_is_not_its_output_is_refused(batch):
    first, second, *_ = batch.whole.splitlines(keepends=True)
    for data, cause in [
        (b"my notes", "its line 1 is not a record"),
        (b'{"id":"batch_req_of_openai","custom_id":"r0"}', "its line 1 is not a record"),
        (first[:99] + b"\n" + second, "its line 1 is not a record"),
        (first + first[:99], "its line 2 is not a record"),
        (first + second.replace(b'"seed":3,', b'"seed":4,'), "its seed is 3, and this one is 4"),
        (first.replace(b'"version":1', b'"version":2'), "version 2 .* needs a later Lockstep"),
    ]:
        batch.target.write_bytes(data)
        batch.refuses(cause)


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_output_that_is_the_input_is_refused(batch, link):
    batch.target.unlink()
    link(batch.source, batch.target)
    batch.refuses("is the input")


def test_an_output_that_is_no_file_is_refused(batch):
    batch.target.unlink()
    os.mkfifo(batch.target)
    with pytest.raises(LockstepError, match="the output must be a file"):
        batch.run()


def test_an_output_of_the_first_release_is_continued(batch, llm):
    """The sample must never be changed. Only its fingerprint is today's here."""
    old = (SAMPLE / "out.jsonl").read_bytes()
    old = re.sub(rb"fp_\w+", llm.fingerprint.encode(), old)
    shutil.copy(SAMPLE / "in.jsonl", batch.source)
    batch.target.write_bytes(old)
    assert batch.run()[:3] == (7, 5, 2)
    assert batch.target.read_bytes().startswith(old[: old.rindex(b"\n")])
    first, *_, torn, last = read(batch.target)
    assert last["lockstep"] == first["lockstep"]
    seeds = [(x["custom_id"], x["response"]["body"]["seed"]) for x in (torn, last)]
    assert seeds == [("torn", 118197050032389), ("not begun", 2487880972329649)]
