"""The check at load passes a sound back end and refuses a faulty one. The CPU's stands in."""

import pytest

from lockstep.backends.cuda.self_check import check_bits
from lockstep.base.errors import CardError
from lockstep.base.options import EngineOptions
from lockstep.loading.model import load


def faulty(run, is_hit):
    def changed(plan):
        error = 1e-5 * is_hit(*plan.segments)
        return [score._replace(logprob=score.logprob - error) for score in run(plan)]

    return changed


@pytest.mark.parametrize(
    "is_hit",
    [lambda x: x.stop == 41, lambda x: x.stop > 200, lambda x: x.start > 0],
    ids=["one tile", "a long prompt", "decoding"],
)
def test_a_fault_in_one_kind_of_step_is_found(tiny_model, is_hit):
    _, backend = load(tiny_model("llama"), EngineOptions())
    sound = backend.run
    check_bits(backend, 300, sound)
    with pytest.raises(CardError, match="differ from the CPU's"):
        check_bits(backend, 300, faulty(sound, lambda _: True))
    backend.run = faulty(sound, is_hit)
    with pytest.raises(CardError, match="depend on its batch"):
        check_bits(backend, 300, None)
