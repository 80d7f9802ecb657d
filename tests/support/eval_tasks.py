"""Local lm-eval tasks of all four output types, cut from the prose so that lengths are uneven."""

import json

from support import tiny

WORDS = tiny.PROSE.split()
NAMES = ["choice", "likelihood", "rolling", "generation"]


def _span(start, count):
    return " ".join(WORDS[start : start + count])


def write_task(folder, name, documents, metric, **settings):
    data = folder / f"{name}.jsonl"
    data.write_text("".join(json.dumps(document) + "\n" for document in documents))
    task = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "doc_to_text": "{{text}}",
        "doc_to_target": "target",
        "metric_list": [{"metric": metric}],
        "metadata": {"version": 1},
        **settings,
    }
    (folder / f"{name}.yaml").write_text(json.dumps(task))  # JSON is YAML


def write_all(folder):
    cuts = [(37 * index, 3 + 11 * index % 40) for index in range(9)]
    write_task(
        folder,
        "choice",
        [
            {
                "text": _span(start, count),
                "choices": [_span(start + count + 50 * k, 3 + k) for k in range(3)],
                "target": 0,
            }
            for start, count in cuts
        ],
        "acc",
        output_type="multiple_choice",
        doc_to_choice="choices",
    )
    pairs = [{"text": _span(s, n), "target": " " + _span(s + n, 4)} for s, n in cuts]
    pairs.append({"text": "The capital of France is", "target": " Paris. Paris is"})
    pairs.append({"text": "", "target": _span(0, 5)})
    write_task(folder, "likelihood", pairs, "acc", output_type="loglikelihood")
    texts = [{"text": "", "target": _span(count, count)} for count in (5, 60, 230)]
    write_task(folder, "rolling", texts, "word_perplexity", output_type="loglikelihood_rolling")
    until = {"until": [".", ",", "\n", ";", " and"], "max_gen_toks": 10, "do_sample": False}
    write_task(folder, "generation", pairs[:6], "exact_match", generation_kwargs=until)
    return folder
