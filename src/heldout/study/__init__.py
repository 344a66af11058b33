"""Tables, splits, transforms and noise declarations."""

from heldout.study.holdout import Holdout
from heldout.study.noise import (
    Bernoulli,
    Laplace,
    LogNormal,
    NegativeBinomial,
    Noise,
    Normal,
    StudentT,
    Supplied,
)
from heldout.study.reader import read_table
from heldout.study.study import Study
from heldout.study.transforms import Standardize

__all__ = [
    "Bernoulli",
    "Holdout",
    "Laplace",
    "LogNormal",
    "NegativeBinomial",
    "Noise",
    "Normal",
    "Standardize",
    "StudentT",
    "Study",
    "Supplied",
    "read_table",
]
