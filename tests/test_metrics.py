import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import heldout as ho
from heldout import metrics


@pytest.mark.parametrize(
    ("observed", "predicted", "expected"),
    [
        ([40, 55, 62], [43, 51, 68], 4.509),
        ([40, 55, 62], [49, 58, 65], 5.745),
        ([10, 14], [12, 11], 2.550),
        ([28, 74], [35, 85], 9.220),
        ([28, 74], [30, 68], 4.472),
    ],
)
def test_rmse(observed, predicted, expected):
    assert metrics.rmse(observed, predicted) == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize(
    ("observed", "mean", "sd", "z", "total"),
    [
        ([28, 74], [35, 85], 5, [-1.4, -2.2], 6.8),
        ([28, 74], [30, 68], 5, [-0.4, 1.2], 1.6),
        ([80, 0.6], [65, 0.68], [10, 0.05], [1.5, -1.6], 4.81),
        ([80, 0.6], [77, 0.55], [10, 0.05], [0.3, 1.0], 1.09),
        ([0.4], [0.5], 0.05, [-2], 4),
    ],
)
def test_standardized_residuals(observed, mean, sd, z, total):
    found = metrics.standardized_residuals(observed, mean, sd)
    assert found == pytest.approx(z)
    assert (found**2).sum() == pytest.approx(total)


def test_a_probability_at_the_threshold_is_positive():
    assert metrics.accuracy([1, 0, 0, 1], [0.5, 0.49, 0.5, 0.9]) == 0.75
    assert metrics.accuracy([1, 0, 0, 1], [0.5, 0.49, 0.5, 0.9], threshold=0.2) == 0.5


def test_a_missing_value_is_not_dropped():
    assert np.isnan(metrics.rmse([1, np.nan], [1, 2]))
    assert np.isnan(metrics.accuracy([1, 0], [0.9, np.nan]))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: metrics.rmse([1, 2], [[1], [2]]), "shape"),
        (lambda: metrics.rmse([], []), "empty"),
        (lambda: metrics.rmse(["a"], [1]), "not numeric"),
        (lambda: metrics.standardized_residuals([1], [1], 0), "positive"),
        (lambda: metrics.accuracy([2], [0.5]), "0 and 1"),
        (lambda: metrics.accuracy([1], [1.5]), "outside"),
    ],
)
def test_bad_arrays(call, words):
    with pytest.raises(ho.DataError, match=words):
        call()


@given(st.lists(st.floats(-1e3, 1e3), min_size=1), st.floats(0.01, 100))
def test_rmse_of_a_constant_error_is_that_error(values, error):
    assert metrics.rmse(values, np.add(values, error)) == pytest.approx(error)
