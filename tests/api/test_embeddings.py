"""Embeddings and reranking: against sentence-transformers, under the promise, and served."""

import asyncio
import json

import numpy as np
import openai
import peft
import pytest
import torch
import transformers

from lockstep import LLM, AsyncLLM, GenerationError, ModelError, RequestError, _native
from lockstep.base.options import EngineOptions
from lockstep.tools.verify.model.verification import ModelVerification
from support import auditing, batches, oracle, tiny, tiny_embedders
from support.command import started
from support.serving import serve
from support.tiny_embedders import CONTEXT, EMBEDDERS, RERANKERS

MINILM, MS_MARCO = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [tiny.PROSE[size : 2 * size] for size in (1, 17, 60, 61, 150, 333)]
LONG = tiny.PROSE[:3000]


def results(llm, texts, **options):
    if llm._model.embedder.is_reranker:
        return llm.rerank(TEXTS[2], texts, **options)
    return llm.embed(texts, **options)


@pytest.mark.parametrize("name", EMBEDDERS)
def test_vectors_are_those_of_sentence_transformers(tiny_embedder, name):
    theirs = tiny_embedders.oracle(tiny_embedder(name))
    with LLM(tiny_embedder(name), kv_dtype="f32", max_batch_tokens=50) as llm:
        ours = llm.embed([*TEXTS, LONG], truncate=True)
        asked = llm.embed(TEXTS[1], prompt_name="query")
    assert ours.dtype == np.float32
    assert np.abs(ours - theirs.encode([*TEXTS, LONG])).max() < oracle.ROUNDING
    assert np.abs(asked - theirs.encode_query(TEXTS[1:2])).max() < oracle.ROUNDING


@pytest.mark.parametrize("name", RERANKERS)
@pytest.mark.parametrize("query", [TEXTS[1], LONG[:2000]], ids=["short", "long"])
def test_scores_are_those_of_a_cross_encoder(tiny_embedder, name, query):
    documents = [*TEXTS, LONG[:1000], LONG]
    theirs = tiny_embedders.oracle(tiny_embedder(name)).predict([(query, x) for x in documents])
    with LLM(tiny_embedder(name)) as llm:
        assert np.abs(llm.rerank(query, documents, truncate=True) - theirs).max() < oracle.ROUNDING
    assert np.ptp(theirs) > 20 * oracle.ROUNDING


def test_published_weights():
    texts = [*TEXTS, LONG, "", "Crème brûlée, 東京 [SEP] and after"]
    theirs = tiny_embedders.SentenceTransformer(MINILM).encode(texts)
    with LLM(MINILM) as llm, LLM(MINILM, quantize="q8") as quantized:
        assert np.abs(llm.embed(texts, truncate=True) - theirs).max() < oracle.ROUNDING
        # Texts that merely share their subject have a cosine of about 0.5.
        assert (quantized.embed(texts, truncate=True) * theirs).sum(1).min() > 0.998
    scores = tiny_embedders.CrossEncoder(MS_MARCO).predict([(TEXTS[2], x) for x in texts[:-2]])
    with LLM(MS_MARCO) as llm:
        assert np.abs(results(llm, texts[:-2], truncate=True) - scores).max() < oracle.ROUNDING


@pytest.mark.parametrize(
    ("name", "arithmetic"),
    [
        ("bert", {}),
        ("bert-reranker", {"quantize": "q4"}),
        ("roberta", {"quantize": "q8", "kv_dtype": "q8"}),
        ("qwen3", {"quantize": "q8"}),
        ("windowed", {}),
    ],
)
def test_a_vector_has_the_same_bits_in_any_batch_and_on_any_cpu(tiny_embedder, name, arithmetic):
    texts = [*TEXTS, LONG]
    with LLM(tiny_embedder(name), **arithmetic, prefix_cache=False) as llm:
        alone = b"".join(results(llm, [text], truncate=True).tobytes() for text in texts)
    settings = [{"threads": 3}, {"max_batch_tokens": 7}, {"kv_cache_size": "400K"}]
    for options in settings + [{"isa": isa} for isa in _native.available_isas()]:
        with LLM(tiny_embedder(name), **arithmetic, **options) as llm:
            assert results(llm, texts * 2, truncate=True).tobytes() == alone * 2, options


@pytest.mark.parametrize("name", ["bert-reranker", "qwen3"])
def test_verify_tries_each_axis_that_applies(tiny_embedder, name):
    verification = ModelVerification(str(tiny_embedder(name)), EngineOptions(quantize="q8"))
    verdicts = {row.axis: row.verdict for row in verification.rows()}
    assert set(verdicts.values()) == {"same"}
    assert {"batch", "threads", "ranks"} <= verdicts.keys()
    assert ("cache hits" in verdicts) == (name == "qwen3")


def test_verify_sees_one_changed_bit(tiny_embedder):
    verification = ModelVerification(str(tiny_embedder("bert")), EngineOptions())
    vectors = verification.subject._vectors
    vectors[0] = bytes([vectors[0][0] ^ 1]) + vectors[0][1:]
    assert next(verification.rows()).verdict == "different"


def test_lengths_dimensions_and_token_ids(tiny_embedder):
    with LLM(tiny_embedder("bert")) as llm:
        assert llm.embed([]).shape == (0, 72)
        with pytest.raises(RequestError, match=f"prompt 1: .* the model takes {CONTEXT}.*truncate"):
            llm.embed(["fits", LONG])
        ids = llm.tokenize(LONG)
        assert np.array_equal(llm.embed(LONG, truncate=9), llm.embed([*ids[:8], ids[-1]]))
        whole, short = llm.embed(TEXTS), llm.embed(TEXTS, dimensions=5)
        assert np.allclose(short, whole[:, :5] / np.linalg.norm(whole[:, :5], axis=1)[:, None])
        for options in {"dimensions": 73}, {"truncate": 2}, {"prompt_name": "title"}:
            with pytest.raises(RequestError, match=r"dimensions|truncate|no prompt 'title'"):
                llm.embed("text", **options)

        async def main():
            async with AsyncLLM(tiny_embedder("bert")) as other:
                return await other.embed(TEXTS)

        assert np.array_equal(asyncio.run(main()), whole)


def test_a_special_token_in_a_document_stays_text(tiny_embedder):
    with LLM(tiny_embedder("bert-reranker")) as llm:
        spelt, spaced = llm.rerank("tide", ["a [SEP] b", "a [ sep ] b"])
    assert spelt == spaced


def test_each_kind_of_model_refuses_the_others_jobs(tiny_embedder, llm):
    with pytest.raises(RequestError, match="the loaded one generates text"):
        llm.embed("text")
    with LLM(tiny_embedder("qwen3")) as embedder:
        with pytest.raises(RequestError, match="needs a reranker"):
            embedder.rerank("a", ["b"])
        for work in embedder.generate, embedder.score, lambda x: embedder.beam_search(x, 2):
            with pytest.raises(RequestError, match="gives embeddings, and cannot generate"):
                work("text")


def test_a_nan_fails_only_its_own_text(tiny_embedder, tmp_path):
    folder = tiny.copy(tiny_embedder("xlm-roberta"), tmp_path / "model")
    tiny.edit_weights(folder, lambda x: x["embeddings.word_embeddings.weight"][9].fill_(np.nan))
    with LLM(folder) as llm, pytest.raises(GenerationError, match=r"1 of 2 .* index 1: .*NaN"):
        llm.embed([[0, 8, 2], [0, 9, 2]])


def test_pooling_is_part_of_the_fingerprint_and_older_files_are_read(tiny_embedder, tmp_path):
    folder = tiny.copy(tiny_embedder("bert"), tmp_path / "model")
    pooling = folder / "1_Pooling" / "config.json"
    fingerprints, vectors = set(), []
    for values in (
        {"pooling_mode": "mean"},
        {"pooling_mode": "cls"},
        {"pooling_mode_cls_token": True},
    ):
        pooling.write_text(json.dumps(values))
        with LLM(folder) as llm:
            fingerprints.add(llm.fingerprint)
            vectors.append(llm.embed(TEXTS).tobytes())
    assert len(fingerprints) == 3
    assert vectors[0] != vectors[1] == vectors[2]


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("1_Pooling/config.json", '"mean"', '"weightedmean"', "pooling_mode .* must be one of"),
        ("1_Pooling/config.json", "true", "false", "include_prompt"),
        ("modules.json", "normalize.Normalize", "Router", "has a 'Router'"),
        ("modules.json", '"1_Pooling"', '"../1_Pooling"', "not a folder beside it"),
        (
            "config_sentence_transformers.json",
            '"SentenceTransformer"',
            '"SparseEncoder"',
            "model_type",
        ),
        ("config.json", '"BertModel"', '"BertForSequenceClassification"', "one Pooling"),
        (
            "config.json",
            '"num_hidden_layers": 2',
            '"num_hidden_layers": 1',
            "weights have 2 layers",
        ),
    ],
)
def test_what_would_give_other_vectors_is_refused(tiny_embedder, tmp_path, file, old, new, cause):
    path = tiny.copy(tiny_embedder("bert"), tmp_path / "model") / file
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ModelError, match=cause):
        LLM(tmp_path / "model")


def test_the_openai_client_gets_the_same_bits_from_a_worker(tiny_embedder):
    with LLM(tiny_embedder("bert")) as llm:
        expected, counts = llm.embed(TEXTS), [len(llm.tokenize(text)) for text in TEXTS]
    with started(tiny_embedder("bert"), "--port", 0, "--threads", 1) as (_, url, _):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
        for options in {}, {"encoding_format": "float"}:  # its default is base64
            answer = client.embeddings.create(model="", input=TEXTS, **options)
            assert np.array_equal([x.embedding for x in answer.data], expected)
            assert answer.usage.prompt_tokens == sum(counts)
        with pytest.raises(openai.BadRequestError, match=f"the model takes {CONTEXT}"):
            client.embeddings.create(model="", input=LONG)
        with pytest.raises(openai.BadRequestError, match="gives embeddings"):
            client.post("/completions", body={"prompt": "text"}, cast_to=object)


def test_rerank_sorts_and_returns_the_documents(tiny_embedder):
    with LLM(tiny_embedder("xlm-reranker")) as llm:
        scores = llm.rerank("tide", TEXTS).tolist()
    best = sorted(range(len(TEXTS)), key=lambda index: -scores[index])[:2]
    with serve(tiny_embedder("xlm-reranker")) as server:
        documents = [TEXTS[0], *({"text": text} for text in TEXTS[1:])]
        body = {"query": "tide", "documents": documents, "top_n": 2, "return_documents": True}
        assert server.post("/v1/rerank", **body).json()["results"] == [
            {"index": x, "relevance_score": scores[x], "document": {"text": TEXTS[x]}} for x in best
        ]
        for wrong in [], "text", [1], [{"image": "x"}], ["x"] * 2049:
            assert server.post("/v1/rerank", query="tide", documents=wrong).status_code == 400
        server.reset()


@pytest.mark.parametrize(
    ("name", "url", "body", "number"),
    [
        ("qwen3", "/v1/embeddings", {"input": TEXTS, "dimensions": 4}, '"embedding":['),
        ("bert-reranker", "/v1/rerank", {"query": "a", "documents": TEXTS}, '"relevance_score":'),
    ],
)
def test_recordings_and_batches_are_audited(tiny_embedder, tmp_path, name, url, body, number):
    model = tiny_embedder(name)
    with serve(model, record=tmp_path) as server:
        served = server.post(url, **body).json()
    assert auditing.verdicts(auditing.audit(model, tmp_path)) == ["confirmed"]

    (log := tmp_path / "out.jsonl").unlink()
    auditing.batch(model, tmp_path / "in.jsonl", log)
    assert batches.read(log)[0]["response"]["body"] == served | {"model": str(model)}
    assert auditing.verdicts(auditing.audit(model, tmp_path)) == ["confirmed"]
    text = log.read_text().replace(f"{number}-", number, 1).replace(f"{number}0.", f"{number}1.", 1)
    log.write_text(text)
    assert auditing.verdicts(auditing.audit(model, tmp_path)) == ["differs"]


def test_an_adapter_on_all_of_an_encoder_agrees_with_peft(tiny_embedder, tmp_path):
    theirs = tiny_embedders.oracle(folder := tiny_embedder("bert"))
    body = next(x for x in theirs.modules() if isinstance(x, transformers.PreTrainedModel))
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    torch.manual_seed(0)
    peft.get_peft_model(body, config).save_pretrained(tmp_path)
    expected = theirs.encode(texts := [tiny.PROSE[:200], "The tide"])
    with LLM(folder, lora={"a": tmp_path}) as llm:
        assert abs(llm.with_lora("a").embed(texts) - expected).max() < 1e-5
        assert abs(llm.embed(texts) - expected).max() > 1e-2
    with pytest.raises(ModelError, match=r"it changes 'pooler\.dense'"):
        LLM(tiny_embedder("bert-reranker"), lora={"a": tmp_path})
