"""A multiple-choice lm-eval task on Lockstep, served and in process, and on the `hf` back end."""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import lm_eval
from figures import spread
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager
from serving import WORDS, running

from lockstep.integrations.lm_eval import LockstepLM

NUM_SHOTS = 5
# About the sizes of ARC-Challenge's.
QUESTION_WORDS, CHOICE_WORDS = (12, 34), (3, 7)


def write_task(folder: Path, num_questions: int) -> None:
    rng = random.Random(0)

    def passage(sizes: tuple[int, int]) -> str:
        start = rng.randrange(len(WORDS) - sizes[1])
        return " ".join(WORDS[start : start + rng.randint(*sizes)])

    files = {split: str(folder / f"{split}.jsonl") for split in ("train", "test")}
    for split, count in [("train", NUM_SHOTS), ("test", num_questions)]:
        documents = [
            {"text": passage(QUESTION_WORDS), "choices": [passage(CHOICE_WORDS) for _ in range(4)]}
            for _ in range(count)
        ]
        Path(files[split]).write_text("\n".join(json.dumps(x | {"target": 0}) for x in documents))
    task = {
        "task": "questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "fewshot_split": "train",
        "fewshot_config": {"sampler": "first_n"},
        "num_fewshot": NUM_SHOTS,
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{text}}?\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "target",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "questions.yaml").write_text(json.dumps(task))


def evaluate(model: object, folder: Path, limit: int | None = None) -> tuple[float, list[float]]:
    """Seconds, with the model loaded already, and every choice's score."""
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    started = time.perf_counter()
    results = lm_eval.simple_evaluate(
        model, tasks=["questions"], task_manager=manager, bootstrap_iters=0, limit=limit
    )
    samples = results["samples"]["questions"]
    scores = [score for sample in samples for score, _ in sample["filtered_resps"]]
    return time.perf_counter() - started, scores


def served(model: str, folder: Path) -> tuple[float, list[float]]:
    with running(sys.executable, "-m", "lockstep", "serve", model) as url:
        url += "/v1/completions"
        return evaluate(LocalCompletionsAPI(url, batch_size=16, num_concurrent=4), folder)


def fastest_hf(model: str, folder: Path) -> HFLM:
    """In fp32, since its bf16 scores are off by up to 0.25."""
    peer = HFLM(model, dtype="float32", device="cpu")
    evaluate(peer, folder, limit=1)
    seconds = {}
    for peer.batch_size_per_gpu in (1, 4, 16):
        seconds[peer.batch_size_per_gpu], _ = evaluate(peer, folder, limit=4)
    peer.batch_size_per_gpu = min(seconds, key=seconds.__getitem__)
    print(f"hf runs with batch size {peer.batch_size_per_gpu}", file=sys.stderr)
    return peer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--questions", type=int, default=100)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        write_task(folder := Path(name), arguments.questions)
        peer = fastest_hf(arguments.model, folder)
        # Each run starts a new engine, with nothing in its cache.
        ours = {
            "Lockstep's server": lambda: served(arguments.model, folder),
            "Lockstep in process": lambda: evaluate(LockstepLM(arguments.model), folder),
        }
        runs = {name: [run(), run()] for name, run in ours.items()}
        peer_seconds, peer_scores = evaluate(peer, folder)
        runs = {name: [*runs[name], run(), run()] for name, run in ours.items()}

    print("| Back end | Seconds | Times as fast as hf | Largest difference from hf's scores |")
    print(f"|---|--:|--:|--:|\n| hf | {peer_seconds:.0f} | | |")
    for name, own in runs.items():
        times = [seconds for seconds, _ in own]
        error = max(abs(a - b) for _, x in own for a, b in zip(x, peer_scores, strict=True))
        print(f"| {name} | {spread(times, 1)} | {peer_seconds / median(times):.1f} | {error:.4f} |")


if __name__ == "__main__":
    main()
