"""One peer of int8_peers.py with one choice of settings, run by the peers' own interpreter.

It answers each line of JSON, [prompts, how many tokens to add to each], with the seconds taken.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

Prompts = list[list[int]]


class OpenVino:
    def __init__(self, folder: Path, num_threads: int, settings: dict[str, Any]) -> None:
        import openvino  # type: ignore[import-not-found]
        import openvino_genai as genai  # type: ignore[import-not-found]

        self.version = genai.__version__
        self._tensor, self._config = openvino.Tensor, genai.GenerationConfig
        properties = {"INFERENCE_NUM_THREADS": num_threads, **settings}
        self._is_stateful = properties.pop("pipeline") == "stateful"
        if self._is_stateful:
            self._pipeline = genai.LLMPipeline(
                folder, "CPU", ATTENTION_BACKEND="SDPA", **properties
            )
        else:
            scheduler = genai.SchedulerConfig()
            scheduler.enable_prefix_caching = False
            scheduler.max_num_batched_tokens = 512
            scheduler.cache_size = 1  # in GB; otherwise it grows while it is timed
            self._pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)

    def generate(self, prompts: Prompts, num_tokens: int) -> Prompts:
        import numpy as np

        config = self._config(max_new_tokens=num_tokens, ignore_eos=True)
        ids = np.array(prompts, np.int64)
        if self._is_stateful:
            return list(self._pipeline.generate(self._tensor(ids), config).tokens)
        rows = [self._tensor(row[None]) for row in ids]
        results = self._pipeline.generate(rows, [config] * len(rows))
        return [result.m_generation_ids[0] for result in results]


class CTranslate2:
    def __init__(self, folder: Path, num_threads: int, settings: dict[str, Any]) -> None:
        import ctranslate2  # type: ignore[import-not-found]

        self.version = ctranslate2.__version__
        self._num_replicas = num_threads if settings.get("replica_per_thread") else 1
        self._vocabulary = json.loads((folder / "vocabulary.json").read_text())
        self._generator = ctranslate2.Generator(
            str(folder),
            compute_type="int8",
            inter_threads=self._num_replicas,
            intra_threads=num_threads // self._num_replicas,
        )

    def generate(self, prompts: Prompts, num_tokens: int) -> Prompts:
        results = self._generator.generate_batch(
            [[self._vocabulary[id] for id in prompt] for prompt in prompts],
            max_batch_size=-(-len(prompts) // self._num_replicas),
            max_length=num_tokens,
            end_token=[],
            include_prompt_in_result=False,  # or it reads the prompt one token at a time
        )
        return [result.sequences_ids[0] for result in results]


def main() -> None:
    name, folder, num_threads, settings = sys.argv[1:]
    # The peers' own messages must not pass for answers.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    kind = OpenVino if name == "OpenVINO GenAI" else CTranslate2
    peer = kind(Path(folder), int(num_threads), json.loads(settings))
    print(peer.version, file=answers)
    for line in sys.stdin:
        prompts, num_tokens = json.loads(line)
        started = time.perf_counter()
        outputs = peer.generate(prompts, num_tokens)
        seconds = time.perf_counter() - started
        if (lengths := list(map(len, outputs))) != [num_tokens] * len(prompts):
            sys.exit(f"{name} was asked for {num_tokens} tokens each, and gave {lengths}")
        print(seconds, file=answers)


if __name__ == "__main__":
    main()
