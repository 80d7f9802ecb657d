"""Updates reach the event loop in rounds, and a crowded round joins each answer's tokens."""

import asyncio

import pytest

from lockstep.engine.request import TokenScore, Update
from lockstep.server import batcher, service
from lockstep.server.batcher import UpdateBatcher
from support import tiny
from support.serving import frames, serve


def test_during_a_pause_only_a_first_or_final_update_is_handed_over(monkeypatch):
    monkeypatch.setattr(batcher, "PAUSE_SECONDS_PER_STREAM", 1000)
    monkeypatch.setattr(batcher, "MAX_PAUSE_SECONDS", 1000)
    got = {"a": [], "b": []}
    a, b = (own.extend for own in got.values())

    async def main():
        subject, token = UpdateBatcher(), Update(0, [TokenScore(1, 0.0)])

        async def counts_after(*posts):
            for recipient, update in posts:
                subject.post(recipient, [update])
            await asyncio.sleep(0)
            return [len(own) for own in got.values()]

        assert await counts_after((a, token)) == [1, 0]  # a lone stream starts no pause
        assert await counts_after((a, token), (b, token)) == [2, 1]
        assert await counts_after((a, token), (b, token)) == [2, 1]
        assert await counts_after((b, Update(0, finish_reason="stop"))) == [2, 3]
        subject._end_pause()
        assert await counts_after() == [3, 3]

    asyncio.run(main())


def test_joined_pieces_add_up_to_the_same_answers(tiny_model, server, monkeypatch):
    body = {"prompt": tiny.PROSE[:40], "n": 3, "seed": 1, "max_tokens": 30, "logprobs": 2}
    body |= {"echo": True, "return_token_ids": True}
    first = server.post("/v1/completions", **body).json()["choices"][0]
    body["stop"] = server.model.tokenizer.decode(first["token_ids"][20:22])
    expected = server.post("/v1/completions", **body).json()["choices"]
    assert expected[0]["finish_reason"] == "stop"

    class Crowded(UpdateBatcher):
        def __init__(self):
            super().__init__()
            self._is_pausing = self.is_crowded = True  # only urgent updates will start a round

    monkeypatch.setattr(service, "UpdateBatcher", Crowded)
    with serve(tiny_model("llama")) as crowded:
        chunks = frames(crowded.post("/v1/completions", **body, stream=True))[:-1]
    assert len(chunks) < 20
    for whole in expected:
        own = [x["choices"][0] for x in chunks if x["choices"][0]["index"] == whole["index"]]
        assert "".join(x["text"] for x in own) == whole["text"]
        assert [id for x in own for id in x["token_ids"]] == whole["token_ids"]
        assert own[-1]["finish_reason"] == whole["finish_reason"]
        for key, values in whole["logprobs"].items():
            assert [value for x in own for value in x["logprobs"][key]] == values


@pytest.mark.parametrize(("logprobs", "num_trips"), [(0, 1), (20, 2)])
def test_only_a_large_answer_is_written_on_a_helper_thread(
    server, monkeypatch, logprobs, num_trips
):
    trips, offload = [], service.Service.offload
    monkeypatch.setattr(service.Service, "offload", lambda *x: trips.append(x) or offload(*x))
    body = {"prompt": [5, 6], "max_tokens": 30, "ignore_eos": True, "logprobs": logprobs}
    assert server.post("/v1/completions", **body).status_code == 200
    assert len(trips) == num_trips
