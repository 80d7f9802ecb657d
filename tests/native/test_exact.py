import math

import pytest

from lockstep.base import exact


@pytest.mark.parametrize("x", [1, 1.5, 7, 10000.0, 1e-9])
def test_logs_and_powers_agree_with_libm_to_its_last_bits(x):
    assert exact.log(x) == pytest.approx(math.log(x), rel=4e-16, abs=0)
    for exponent in (0, 1, -0.7, 2.5):
        assert exact.power(x, exponent) == pytest.approx(x**exponent, rel=4e-16, abs=0)
