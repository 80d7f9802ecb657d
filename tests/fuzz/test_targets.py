import random

import pytest

from fuzz.choices import Choices
from fuzz.targets import TARGETS, Place


@pytest.mark.filterwarnings("ignore::SyntaxWarning")  # of Python about senseless templates
@pytest.mark.parametrize("target", TARGETS)
def test_seeded_cases(target, tiny_model, tmp_path):
    place, chance = Place(tmp_path, tiny_model), random.Random(0)
    outcomes = {target(Choices(chance.randbytes(128)), place) for _ in range(TARGETS[target])}
    assert len(outcomes) > 1  # or the cases never get past the first check
