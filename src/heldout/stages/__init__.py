"""Fit, predict, score: in that order, and only the last reads a held-out outcome."""

from heldout.stages.assessment import Assessment
from heldout.stages.crossvalidation import CrossValidation, cross_validate
from heldout.stages.fitting import Fit, fit
from heldout.stages.forecast import Forecast
from heldout.stages.planning import Plan, plan
from heldout.stages.workflow import assess, load

__all__ = [
    "Assessment",
    "CrossValidation",
    "Fit",
    "Forecast",
    "Plan",
    "assess",
    "cross_validate",
    "fit",
    "load",
    "plan",
]
