"""`lockstep perplexity`, against transformers."""

import json
import math

import pytest

from lockstep import LLM, RequestError
from lockstep.cli import app
from lockstep.tools.perplexity import measure_perplexity
from support import oracle, tiny

TEXT = tiny.PROSE[:300]


@pytest.mark.parametrize("context", [tiny.CONTEXT, 32])
def test_each_token_but_the_first_is_scored_once(tiny_model, llm, tmp_path, capsys, context):
    (file := tmp_path / "text").write_text(TEXT, "utf-16", newline="\r\n")
    flags = ["--activations", "f32", "--kv-dtype", "f32", "--max-context", str(context), "--json"]
    app(["perplexity", str(tiny_model("llama")), str(file), *flags], standalone_mode=False)
    found, ids = json.loads(capsys.readouterr().out), llm.tokenize(TEXT)
    reference, starts = oracle.load(tiny_model("llama")), range(0, len(ids) - 1, context - 1)
    total = sum(oracle.scores(reference, ids[x : x + context]).sum().item() for x in starts)
    assert (found["num_tokens"], found["num_windows"]) == (len(ids) - 1, len(starts))
    assert (len(starts) > 2) == (context == 32)
    assert abs(math.log(found["perplexity"]) + total / (len(ids) - 1)) < oracle.ROUNDING


def test_each_window_opens_with_bos_if_the_model_has_it(sentencepiece_folder):
    with LLM(sentencepiece_folder, max_context=32) as llm:
        bos, *ids = llm.tokenize(TEXT)
        assert llm.tokenize("") == [bos]
        windows = llm.score([[bos, *ids[x : x + 31]] for x in range(0, len(ids), 31)])
        total = sum(sum(scores.logprobs[1:]) for scores in windows)
        assert measure_perplexity(llm, TEXT).nll == pytest.approx(-total / len(ids), rel=1e-12)


def test_a_text_with_nothing_to_score_or_too_much_is_refused(llm, tmp_path):
    with pytest.raises(RequestError, match="needs two tokens or more"):
        measure_perplexity(llm, "a")
    (empty := tmp_path / "empty").touch()
    for file, cause in [(empty, "is empty"), ("/dev/zero", "larger than 16 MiB"), ("no", "cannot")]:
        with pytest.raises(RequestError, match=cause):
            app(["perplexity", "model", str(file)], standalone_mode=False)
