"""Individuals' effects against their covariates."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from heldout.display import colours
from heldout.errors import DataError
from heldout.plots import arrangement, style
from heldout.plots.style import GREY, INK, text
from heldout.stages import Assessment, estimates
from heldout.tables.columns import is_numeric

_MOST_EFFECTS, _MOST_COVARIATES = 8, 4


@style.styled
def effects(
    result: Assessment, mechanism: str | None = None, covariates: Iterable[str] | None = None
) -> Figure:
    """Each calibration individual's effects, as posterior means, against its covariates.

    A trend is a relation that the mechanism lacks. Without ``covariates``, the four that explain
    the most are drawn.
    """
    fit = result.forecast.fit
    name = arrangement.choose("mechanism", mechanism, fit.mechanisms)
    every, inputs = estimates.against_covariates(fit.study, fit.mechanisms[name].get("effects", []))
    if inputs.empty:
        raise DataError(
            f"There is nothing to draw for {name!r}: it has no effects, or no input tells its "
            "individuals apart.\nChoose another mechanism. A fit that heldout 0.1 saved needs "
            "to be run again."
        )
    shown = every[:_MOST_EFFECTS]
    deviations = [pd.Series(own["deviations"]).reindex(inputs.index) for own in shown]
    shares = pd.DataFrame(
        {c: [estimates.explained(d, inputs[c]) for d in deviations] for c in inputs}
    )
    if covariates is None:
        columns = list(shares.max().sort_values(ascending=False, kind="stable").index)
        columns = columns[:_MOST_COVARIATES]
    else:
        wanted = [covariates] if isinstance(covariates, str) else covariates
        columns = [arrangement.choose("covariate", each, inputs) for each in wanted]
    arrangement.require_rows(len(columns), "no covariates")
    figure, axes = style.panels(len(shown), len(columns), 1.1, sharey="row")
    colour = colours(result)[name]
    for stack, column in zip(axes.T, columns, strict=True):
        known = inputs[column].notna().to_numpy()
        values = inputs[column][known]
        if is_numeric(values) and values.nunique() > 2:
            axis = arrangement.Axis.of(values, np.ones(len(values), bool), True)
        else:
            axis = arrangement.Axis.of_labels(values, np.argsort(values.astype(str).to_numpy()))
        x = axis.positions
        groups = arrangement.bins(x, len(x) if axis.levels else int(np.clip(len(x) // 6, 2, 8)))
        for ax, own, share in zip(stack, deviations, shares[column], strict=True):
            y = own.to_numpy()[known]
            axis.apply(ax)
            ax.axhline(0, color=GREY, linewidth=0.6)
            style.marks(ax, axis.scattered(x), y, np.zeros(len(y)), colour)
            middle = np.transpose([(np.median(x[at]), np.median(y[at])) for at in groups])
            ax.plot(*middle, "_" if axis.levels else "-", color=INK, lw=1, ms=14, zorder=5)
            if np.isfinite(share):
                style.corner(ax, f"R² {max(share, 0):.2f}")
            ax.tick_params(labelbottom=ax is stack[-1])
        lacking = f" ({(~known).sum():,} blank)" if not known.all() else ""
        stack[-1].set_xlabel(
            text(arrangement.column_label(column, result.forecast.plan), 26) + lacking
        )
    for ax, effect in zip(axes[:, 0], shown, strict=True):
        words = f"ln {effect['name']}" if effect["log"] else effect["name"]
        words = words[7:-1] if words.startswith("ln exp(") else words
        ax.set_ylabel(text(words, 16, 2), weight="bold")
    left_out = f" ({len(shown)} of {len(every)} effects)" if len(shown) < len(every) else ""
    figure.supylabel(f"individual minus population{left_out}")
    level = text(every[0]["levels"][0], 20)
    style.legend(figure, [style.key(f"one {level}", colour, "o"), style.key("median", lw=1)])
    return figure
