"""The report's sections, in order."""

from functools import partial
from typing import TYPE_CHECKING

from heldout import plots
from heldout.report import summary
from heldout.report.blocks import Block, Picture, Section

if TYPE_CHECKING:
    from heldout.stages import Assessment


def sections(result: "Assessment") -> list[Section]:
    bands: list[Block] = [
        Picture(partial(plots.forecasts, result, name), f"Forecasts of {name}.")
        for name in result.study.noise
    ]
    misses: list[Block] = [
        Picture(partial(plots.residuals, result, name), f"Residuals in {name}.")
        for name in result.points["holdout"].unique()
    ]
    return [
        Section("result", "Result", summary.blocks(result)),
        Section("forecasts", "Forecasts and data", bands),
        Section("residuals", "Residuals", misses),
    ]
