"""Soaks a real server: clients of every dialect that leave, dawdle and err, and worker kills.

Each question is asked alone, and then at random by all clients, in a KV cache so small that answers
are preempted. Adapters come and go. After each minute of load the server rests and is examined. It
fails on a wrong status, an answer that differs in any digit, pages that are held or CPU that is
used at rest, a traceback, and growth past the bounds in rounds.py.

Other options go to `lockstep serve`.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from questions import ADAPTERS, make_questions
from rounds import MAX_GROWTH, MAX_IDLE_SHARE, Soak
from target import Target, serving

from lockstep.base.disk_cache import DiskCache
from lockstep.checkpoint.files import open_model

# Each cache holds only a small part of what the clients ask for at once.
REAL_MODEL = ["HuggingFaceTB/SmolLM2-135M-Instruct", "--quantize", "q8", "--kv-cache-size", "24MiB"]
TINY_OPTIONS = ["--kv-cache-size", "512KiB"]
# A full store is flat. Places in the queue that are not given back would end in 429.
COMMON_OPTIONS = ["--store-size", "4MiB", "--max-queue", "512"]
# Of equal length. A kill resets the worker, and would hide whatever it has leaked.
PHASES = ["warm-up", "kills", "kills", "worker's warm-up", "calm", "calm"]


def save_tiny_model(folder: Path) -> str:
    """In another process, since it takes torch."""
    code = "import pathlib, sys; from support import tiny; "
    code += "tiny.save('llama', pathlib.Path(sys.argv[1]), {'max_position_embeddings': 2048})"
    tests = Path(__file__).parents[2] / "tests"
    subprocess.run([sys.executable, "-c", code, folder], cwd=tests, check=True)
    return str(folder)


def save_updates(model: str, folder: Path) -> list[str]:
    """Writes what the admin routes will load, and returns the server's options for it."""
    if not (folder / "model").exists():
        source = open_model(model, None, DiskCache()).require("config.json").parent
        shutil.copytree(source, folder / "model")
    code = "import lora, pathlib, sys; lora.save_adapters(sys.argv[1], pathlib.Path(sys.argv[2]))"
    subprocess.run(
        [sys.executable, "-c", code, model, folder], cwd=Path(__file__).parents[1], check=True
    )
    return [f"--admin={folder}", *(f"--lora={name}={folder / name}" for name in ADAPTERS)]


def run_rounds(soak: Soak, minutes: float) -> None:
    """About a minute each, with the rest before it, unless that takes more than half."""
    phases = [x for x in PHASES for _ in range(max(1, round(minutes / len(PHASES))))]
    start, are_warm = time.monotonic(), []
    seconds = 60 * minutes / len(phases)
    for number, phase in enumerate(phases, 1):
        before, left = soak.counts.total(), start + number * seconds - time.monotonic()
        soak.load(
            max(left, seconds / 2), with_kills=phase == "kills", with_update=phase in PHASES[:3]
        )
        if phase.endswith("warm-up") and phases[number] != phase:
            are_warm.append("server" if phase == "warm-up" else "worker")
        seen = soak.rest(are_warm=are_warm)
        print(
            f"{(time.monotonic() - start) / 60:4.1f} min, {phase}: {soak.counts.total() - before} "
            f"requests; {seen}; {soak.faults.total()} faults",
            flush=True,
        )


def conclude(soak: Soak, target: Target, log: Path) -> None:
    num_restarts = target.metric("lockstep_worker_restarts")
    num_preemptions = target.metric("lockstep_preemptions")
    num_tokens = target.metric("lockstep_generated_tokens")
    num_errors = target.metric("lockstep_http_responses", status=r"5\d\d")
    soak.check(num_errors == 0, "status", f"the server counts {num_errors:.0f} of 5xx")
    soak.check(num_restarts == soak.num_kills, "restarts", f"{num_restarts:.0f} workers were lost")
    soak.check(num_preemptions > 0, "pressure", "no answer was preempted; lower --kv-cache-size")
    soak.check((status := target.stop()) == 0, "exit", f"SIGTERM gave the status {status}")
    bugs = re.findall(r"Traceback|never retrieved|never awaited", log.read_text())
    soak.check(not bugs, "log", f"it has {len(bugs)} signs of a bug")

    print(", ".join(f"{count} {behaviour}" for behaviour, count in soak.counts.most_common()))
    print(f"{num_tokens:.0f} tokens, {num_preemptions:.0f} preemptions, {soak.num_kills} kills")
    for name, growth in [*soak.growth.items(), ("bound", MAX_GROWTH)]:
        print("Growth, {}: {:.1f} MiB, {} descriptors, {} threads".format(name, *growth))
    print(f"At rest: up to {soak.idle_share:.1%} of a core; the bound is {MAX_IDLE_SHARE:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--questions", type=int, default=110, help="each is asked alone first")
    models = parser.add_mutually_exclusive_group()
    models.add_argument("--model", help=f"default: {' '.join(REAL_MODEL)}")
    models.add_argument("--tiny", action="store_true", help="a random model, for more requests")
    arguments, options = parser.parse_known_args()

    folder = Path(tempfile.mkdtemp(prefix="lockstep-soak-"))
    print(f"The server's log is {(log := folder / 'server.log')}, and is kept unless all is well.")
    if arguments.tiny:
        model = [save_tiny_model(folder / "admin" / "model"), *TINY_OPTIONS]
    else:
        model = [arguments.model] if arguments.model else REAL_MODEL
    options += save_updates(model[0], folder / "admin")
    with serving([*model, *COMMON_OPTIONS, *options], log) as target:
        soak = Soak(
            target, make_questions(arguments.questions), arguments.clients, folder / "admin"
        )
        print(f"Asking {arguments.questions} questions alone.", flush=True)
        soak.ask_each_alone()
        run_rounds(soak, arguments.minutes)
        conclude(soak, target, log)
    if soak.faults:
        sys.exit("FAILED: " + ", ".join(f"{name} ({n})" for name, n in soak.faults.items()))
    shutil.rmtree(folder)
    print("Passed.")


if __name__ == "__main__":
    main()
