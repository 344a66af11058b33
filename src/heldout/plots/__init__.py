"""Every figure of the report, as a function that returns a Matplotlib figure.

``holdout`` and ``observable`` are needed only where the result has several.

Examples:
    >>> ho.plots.forecasts(result, x="time").savefig("forecasts.png")
"""

from heldout.plots.bands import forecasts
from heldout.plots.covariates import effects
from heldout.plots.forests import forest
from heldout.plots.honesty import coverage, pit_ecdf, reliability, variance, vpc
from heldout.plots.misses import observed_predicted, residuals
from heldout.plots.overlay import held_out, individuals
from heldout.plots.parameters import parameters, sensitivity
from heldout.plots.rivals import calibration_fit, fold_differences, power, ranking, unit_differences
from heldout.plots.scenarios import scenario

__all__ = [
    "calibration_fit",
    "coverage",
    "effects",
    "fold_differences",
    "forecasts",
    "forest",
    "held_out",
    "individuals",
    "observed_predicted",
    "parameters",
    "pit_ecdf",
    "power",
    "ranking",
    "reliability",
    "residuals",
    "scenario",
    "sensitivity",
    "unit_differences",
    "variance",
    "vpc",
]
