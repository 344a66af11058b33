"""The third stage: held-out outcomes against the forecasts."""

import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from heldout import netcdf
from heldout.errors import DataError
from heldout.scoring.laws import Array
from heldout.stages import summary
from heldout.stages.forecast import Forecast
from heldout.stages.scores import row_uniforms, score_part
from heldout.stages.tasks import wants_progress
from heldout.study import Study


@dataclass(frozen=True, repr=False)
class Assessment:
    """Scores, residuals and comparisons. The tables are unrounded copies."""

    forecast: Forecast
    tables: dict[str, pd.DataFrame]
    shared_errors: Array
    """For each row of `units`, its loadings on the Monte Carlo errors that units share."""
    looks: dict[str, dict[str, Any]]
    """For each holdout, as JSON data: its ``status``, and what the record says of earlier looks."""

    @classmethod
    def of(
        cls,
        forecast: Forecast,
        looks: dict[str, dict[str, Any]],
        budget: int,
        executor: Any,
        progress: bool | None,
    ) -> "Assessment":
        fit, study = forecast.fit, forecast.study
        u, shown = row_uniforms(study, fit.seed), wants_progress(progress)
        scores = {
            (name, h): score_part(fit.frozen[name], part, study, h, u, budget, executor, shown)
            for (name, h), part in forecast.parts.items()
            if not np.isnan(study.y[study.held_out[h]]).all()
        }

        def stacked(table: str) -> pd.DataFrame:
            frames = {key: getattr(found, table) for key, found in scores.items()}
            whole = pd.concat(frames, names=["mechanism", "holdout"])
            return whole.reset_index(["mechanism", "holdout"]).reset_index(drop=True)

        tables = {"points": stacked("points"), "units": stacked("units")}
        shared = np.vstack([found.shared for found in scores.values()])
        status = {holdout: look["status"] for holdout, look in looks.items()}
        return cls(
            forecast, summary.with_summaries(forecast, tables, shared, u, status), shared, looks
        )

    @property
    def study(self) -> Study:
        return self.forecast.study

    @property
    def points(self) -> pd.DataFrame:
        """One row per mechanism and scored row."""
        return self.tables["points"].copy()

    @property
    def units(self) -> pd.DataFrame:
        """One row per mechanism and held-out unit: the joint log score of its rows."""
        return self.tables["units"].copy()

    @property
    def summary(self) -> pd.DataFrame:
        """One row per mechanism and holdout."""
        return self.tables["summary"].copy()

    @property
    def comparison(self) -> pd.DataFrame:
        """One row per holdout, metric and ordered pair of mechanisms."""
        return self.tables["comparison"].copy()

    @property
    def observables(self) -> pd.DataFrame:
        """One row per mechanism, holdout and observable: errors in that observable's own units."""
        return self.tables["observables"].copy()

    @cached_property
    def data(self) -> xr.DataTree:
        """Everything that `save` writes.

        ArviZ plots the nodes ``mechanisms/<name>`` and ``holdouts/<holdout>/<name>``.
        """
        tree, safe = self.forecast.to_tree(blind=False), netcdf.safe_name
        tree.attrs["looks"] = json.dumps(self.looks)
        for name, table in self.tables.items():
            tree[f"tables/{name}"] = netcdf.frame_to_dataset(table, "entry")
        tree["errors"] = xr.Dataset({"shared": (("unit", "source"), self.shared_errors)})
        for (name, holdout), part in self.forecast.parts.items():
            for group, dataset in self._predictive_groups(name, part).items():
                tree[f"holdouts/{safe(holdout)}/{safe(name)}/{group}"] = dataset
        return tree

    def _predictive_groups(self, name: str, part: xr.Dataset) -> dict[str, xr.Dataset]:
        """Measured rows only, by observable: ArviZ would read a limit as a value."""
        study, rows = self.study, part["row"].values
        measured = ~np.isnan(study.y[rows]) & (study.censored[rows] == 0)
        chains = len(self.forecast.fit.posteriors[name].position)
        # These repeat the forecast's own draws, so they are kept small.
        draws = part["replicate"].values[:: max(1, part["replicate"].size // 2_000_000)]
        draws = draws[: len(draws) - len(draws) % chains].reshape(chains, -1, len(rows))
        observed, replicated = xr.Dataset(), xr.Dataset()
        for label in study.noise:
            if (own := measured & (study.observables[rows] == label)).any():
                variable = netcdf.safe_name(label) + "_" * (label in ("row", "chain", "draw"))
                at = {"row" if len(study.noise) == 1 else f"{variable}_row": rows[own]}
                kind = int if study.noise[label].discrete and np.isfinite(draws).all() else float
                observed[variable] = xr.DataArray(study.y[rows[own]].astype(kind), at)
                coords = {"chain": np.arange(chains), "draw": np.arange(draws.shape[1])} | at
                replicated[variable] = xr.DataArray(draws[:, :, own].astype(kind), coords)
        return {"observed_data": observed, "posterior_predictive": replicated}

    def inference_data(self, mechanism: str, holdout: str | None = None) -> xr.DataTree:
        """One mechanism's posterior with its predictive draws for one holdout, for ArviZ."""
        holdouts = list(self.study.held_out)
        holdout = holdouts[0] if holdout is None and len(holdouts) == 1 else holdout
        if holdout is None or (mechanism, holdout) not in self.forecast.parts:
            raise DataError(
                f"There is no forecast by {mechanism!r} for the holdout {holdout!r}.\n"
                f"Choose from {list(self.forecast.fit.posteriors)} and {holdouts}."
            )
        posterior = self.forecast.fit.posteriors[mechanism].to_tree()
        groups = {g: posterior[g].to_dataset() for g in ("posterior", "prior", "sample_stats")}
        part = self.forecast.parts[mechanism, holdout]
        return xr.DataTree.from_dict(groups | self._predictive_groups(mechanism, part))

    @classmethod
    def from_tree(cls, tree: xr.DataTree) -> "Assessment":
        tables = {n: netcdf.dataset_to_frame(node) for n, node in tree["tables"].children.items()}
        return cls(
            Forecast.from_tree(tree),
            tables,
            tree["errors"]["shared"].values,
            json.loads(tree.attrs["looks"]),
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one netCDF file that `heldout.load` reads without any of the user's code."""
        netcdf.write(self.data, path, "assessment")

    def report(
        self,
        path: str | os.PathLike[str] = "report.html",
        *,
        title: str | None = None,
        judgements: Any = None,
    ) -> Path:
        """Write one self-contained HTML file, and return its path.

        ``judgements`` has your words for the ICH M15 table and on each mechanism's plausibility:
        a dict, or a TOML file of one.
        """
        from heldout.report import write_report

        return write_report(self, path, title=title, judgements=judgements)

    def export(self, path: str | os.PathLike[str]) -> Path:
        """Write every table as .xlsx or as a folder of CSV files, or the summary as .md or .json."""
        from heldout.report.export import export

        return export(self, path)

    def _repr_html_(self) -> str:
        from heldout.report import notebook_html

        return notebook_html(self)

    def __repr__(self) -> str:
        from heldout.report.text import as_text

        return as_text(self)
