"""How finely a column of numbers was recorded."""

import numpy as np

_MOST = 15


def _magnitude(values: np.ndarray) -> np.ndarray:
    return np.floor(np.log10(np.where(values == 0, 1, np.abs(values))))


def significant(values: np.ndarray) -> np.ndarray:
    """The significant digits that each finite value needs, at most 15."""
    with np.errstate(all="ignore"):
        mantissa = np.abs(values) / 10.0 ** _magnitude(values)
    digits = np.full(len(values), _MOST)
    for count in range(12, 0, -1):
        digits[np.abs(np.round(mantissa, count - 1) - mantissa) < 2e-14] = count
    # Single precision pads a short number with noise, as in 1.769997278.
    if (digits > 7).any() and np.array_equal(values.clip(-1e38, 1e38).astype(np.float32), values):
        for count in range(7, 0, -1):
            close = np.abs(np.round(mantissa, count - 1) - mantissa) < 1e-7 * mantissa
            digits[close & (digits > count)] = count
        digits = np.minimum(digits, 7)
    return digits


def resolution(values: np.ndarray) -> np.ndarray:
    """The step to which each value was rounded, by decimal places or by significant digits."""
    digits, magnitude = significant(values), _magnitude(values)
    finest = (magnitude - digits + 1)[values != 0].min(initial=0)
    return 10.0 ** np.maximum(finest, np.where(values == 0, finest, magnitude - digits.max() + 1))
