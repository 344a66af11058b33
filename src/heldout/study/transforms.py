"""Changes to input columns that are learnt on calibration rows and then frozen."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from heldout.study.columns import numbers


class Transform:
    """Base of the transforms."""

    @property
    def reads(self) -> tuple[str, ...]:
        raise NotImplementedError

    def apply(
        self, design: pd.DataFrame, learn: np.ndarray, used: np.ndarray
    ) -> tuple[pd.DataFrame, dict[str, Any]]:
        raise NotImplementedError


@dataclass(frozen=True)
class Standardize(Transform):
    """``(x - mean) / sd``."""

    column: str

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.column,)

    def apply(
        self, design: pd.DataFrame, learn: np.ndarray, used: np.ndarray
    ) -> tuple[pd.DataFrame, dict[str, Any]]:
        x = numbers(design[self.column])
        mean, sd = float(np.nanmean(x[learn])), float(np.nanstd(x[learn], ddof=1))
        frozen = {"transform": "Standardize", "column": self.column, "mean": mean, "sd": sd}
        return design.assign(**{self.column: (x - mean) / sd}), frozen
