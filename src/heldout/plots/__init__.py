"""Every figure of the report, as a function that returns a Matplotlib figure."""

from heldout.plots.bands import forecasts
from heldout.plots.misses import observed_predicted, residuals

__all__ = ["forecasts", "observed_predicted", "residuals"]
