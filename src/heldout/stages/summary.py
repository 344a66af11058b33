"""Totals over units and rows, and differences between mechanisms."""

from itertools import permutations

import numpy as np
import pandas as pd
from scipy import stats

from heldout import metrics
from heldout.scoring.laws import Array
from heldout.scoring.weights import total_mcse
from heldout.stages.forecast import Forecast

KEYS = ["mechanism", "holdout"]


def with_summaries(
    forecast: Forecast,
    tables: dict[str, pd.DataFrame],
    shared: Array,
    u: Array,
    status: dict[str, str],
) -> dict[str, pd.DataFrame]:
    """``tables`` (points and units) with every table that is derived from them."""
    points, units = tables["points"], tables["units"]
    errors = []
    for (name, holdout, label), own in points.groupby([*KEYS, "observable"], sort=False):
        own = own[own["censored"] == 0]
        mse = metrics.mse(own["observed"], own["predicted"]) if len(own) else np.nan
        errors.append((name, holdout, label, len(own), mse, np.sqrt(mse)))
    observables = pd.DataFrame(errors, columns=[*KEYS, "observable", "n_measured", "mse", "rmse"])
    rows = []
    for (name, holdout), own in units.groupby(KEYS, sort=False):
        z = points.loc[
            (points["mechanism"] == name) & (points["holdout"] == holdout), "z"
        ].to_numpy()
        rows.append(
            {
                "mechanism": name,
                "holdout": holdout,
                "status": status[holdout],
                "log_score": own["log_score"].to_numpy().sum(),
                "mcse": total_mcse(own["mcse"].to_numpy(), shared[own.index]),
                "sum_z2": (z**2).sum(),
                "mean_z2": (z**2).mean(),
            }
        )
    differences = []
    for holdout, own in units.groupby("holdout", sort=False):
        wide = own.pivot(index="unit", columns="mechanism", values="log_score")
        for name, rival in permutations(wide.columns, 2):
            d = (wide[name] - wide[rival]).to_numpy()
            half = stats.t.ppf(0.975, len(d) - 1) * stats.sem(d) * len(d) if len(d) > 1 else np.nan
            differences.append(
                (holdout, "log_score", name, rival, d.sum(), d.sum() - half, d.sum() + half)
            )
    columns = ["holdout", "metric", "mechanism", "rival", "difference", "lower", "upper"]
    comparison = pd.DataFrame(differences, columns=columns)
    return tables | {
        "summary": pd.DataFrame(rows),
        "observables": observables,
        "comparison": comparison,
    }
