"""The third stage: held-out outcomes against the forecasts."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from heldout import netcdf
from heldout.arrays import Array
from heldout.checks import breakdown
from heldout.checks.comparison import CalibrationFit
from heldout.checks.criteria import accepted
from heldout.checks.given_rows import given_table
from heldout.checks.joint_tables import JointScore
from heldout.checks.levels import Bins
from heldout.checks.outside import OutsideForecast
from heldout.checks.power import power_table
from heldout.checks.sample import Sample
from heldout.checks.sentences import worded
from heldout.checks.tables import ROW_TYPES, frame
from heldout.errors import DataError
from heldout.stages import estimates, outside_scores
from heldout.stages.calibration_fit import calibration_fit
from heldout.stages.forecast_data import ForecastData
from heldout.stages.given import score_given
from heldout.stages.mode_scores import score_part
from heldout.stages.row_influence import influential_rows
from heldout.stages.scores import Scores, row_uniforms
from heldout.stages.summary import JointScores, Parts, select, with_summaries
from heldout.stages.tasks import subseed
from heldout.store.reasons import LookStatus
from heldout.study import Study

_ARVIZ_DRAWS = 1000


def _table(name: str, doc: str) -> Any:
    """A table that an earlier release did not store is empty."""
    return property(
        lambda self: (
            self.tables[name].copy() if name in self.tables else frame(ROW_TYPES[name], [])
        ),
        doc=doc,
    )


def _stacked(frames: dict[tuple[str, str], pd.DataFrame]) -> pd.DataFrame:
    whole = pd.concat(frames, names=["mechanism", "holdout"])
    return whole.reset_index(["mechanism", "holdout"]).reset_index(drop=True)


@dataclass(frozen=True, repr=False)
class Assessment:
    """Scores, residuals and comparisons. The tables are unrounded copies.

    Examples:
        >>> result.summary.set_index("mechanism").log_score.idxmax()
        'fast'
    """

    forecast: ForecastData
    tables: dict[str, pd.DataFrame]
    shared_errors: Array
    """For each row of `units`, its loadings on the Monte Carlo errors that units share."""
    looks: dict[str, LookStatus]
    """For each holdout, as JSON data: its ``status``, and what the record says of earlier looks."""
    outside: Parts = field(default_factory=dict)
    """Forecasts made elsewhere, by name and holdout."""

    @classmethod
    def of(
        cls,
        forecast: ForecastData,
        looks: dict[str, LookStatus],
        budget: int,
        executor: Any,
        progress: bool | None,
    ) -> "Assessment":
        fit, study = forecast.fit, forecast.fit.for_scoring
        u = row_uniforms(study, fit.seed)

        def score(name: str, h: str, study: Study, units_only: bool = False) -> Scores:
            frozen, part = fit.frozen[name], forecast.parts[name, h]
            scorer = score_given if h in study.given else score_part
            return scorer(frozen, part, study, h, u, budget, executor, progress, units_only)

        scores = {
            (name, h): score(name, h, study)
            for name, h in forecast.parts
            if not np.isnan(study.y[study.held_out[h]]).all()
        }

        tables = {
            table: _stacked({key: getattr(found, table) for key, found in scores.items()})
            for table in ("points", "units", "contexts", "prior_sensitivity")
        }
        tables["influential_rows"] = influential_rows(
            forecast, scores, partial(score, units_only=True)
        )
        tables["calibration_fit"] = worded(CalibrationFit, calibration_fit(fit.frozen), study)
        shared = np.vstack([found.shared for found in scores.values()])
        joint = {key: found.joint for key, found in scores.items()}
        return cls(forecast, tables, shared, looks)._summarised(joint, u)

    def _summarised(self, joint: JointScores, u: Array) -> "Assessment":
        status: dict[str, str] = {holdout: look["status"] for holdout, look in self.looks.items()}
        given = self.forecast, self.parts, self.tables, self.shared_errors, joint, u, status
        return replace(self, tables=with_summaries(*given))

    def with_outside(self, forecasts: Mapping[str, OutsideForecast]) -> "Assessment":
        """This assessment with forecasts made elsewhere among the rivals, by name.

        Each joins the holdouts that it has rows for, and is marked as not fitted here. None
        can change `accepted`.
        """
        u = row_uniforms(self.study, self.forecast.fit.seed)
        added, tables, shared, joint = outside_scores.with_outside(
            self.study, forecasts, self.parts, self.tables, self.shared_errors, u
        )
        joined = replace(self, tables=tables, shared_errors=shared, outside=self.outside | added)
        return joined._summarised(JointScore.in_summary(self.tables["summary"]) | joint, u)

    @property
    def parts(self) -> Parts:
        """Every forecast in the tables, by mechanism and holdout."""
        return self.forecast.parts | self.outside

    @property
    def study(self) -> Study:
        return self.forecast.fit.for_scoring

    points = _table("points", "One row per mechanism and scored row.")
    units = _table("units", "One row per mechanism and held-out unit, with its joint log score.")
    contexts = _table("contexts", "One row per mechanism and context, with its joint log score.")
    summary = _table("summary", "One row per mechanism and holdout.")
    observables = _table("observables", "Errors in each observable's own units.")
    intervals = _table("intervals", "Errors and accuracies with intervals that resample units.")
    reliability = _table("reliability", "For binary outcomes, observed shares by probability.")
    comparison = _table("comparison", "One row per holdout, metric and ordered pair.")
    comparison_by_context = _table("comparison_by_context", "The same within each context.")
    claims = _table("claims", "What each holdout allows one to say, in words.")
    findings = _table("findings", "Each check against the replicates, and what it found.")
    spreads = _table("spreads", "Each spread reported beside a held-out mean, and its forecast.")
    coverage = _table("coverage", "Coverage and width of the 50, 80 and 95% intervals.")
    pit_ecdf = _table("pit_ecdf", "The ECDF of the PIT, with its simultaneous 95% envelope.")
    variance = _table("variance", "Shares of variance from noise, individuals and parameters.")
    parameters = _table("parameters", "Which parameters were informed, and which matter.")
    combinations = _table("combinations", "The same for combinations of parameters.")
    prior_sensitivity = _table("prior_sensitivity", "The log score's slope in each prior's power.")
    influential_rows = _table("influential_rows", "What an outlying row costs each mechanism.")
    calibration_fit = _table("calibration_fit", "PSIS-LOO on calibration rows: no validation.")
    endpoints = _table("endpoints", "Each held-out profile's endpoints, observed and forecast.")
    endpoint_means = _table("endpoint_means", "The same for each context's mean over units.")
    endpoint_ratios = _table("endpoint_ratios", "The same for its ratio to the reference.")
    endpoint_summary = _table("endpoint_summary", "Fold errors and coverage of all three.")
    criteria = _table("criteria", "Each acceptance criterion: met, not met or cannot tell.")

    @property
    def accepted(self) -> bool:
        """Whether the first in each scored holdout's planned ranking meets every criterion."""
        return accepted(self.tables["criteria"])

    @property
    def given(self) -> pd.DataFrame:
        """For holdouts with given rows: each figure beside that of the forecast without them."""
        return given_table(self.study, self.forecast.parts, self.tables)

    @property
    def serial_correlation(self) -> pd.DataFrame:
        """Whether calibration residuals run in streaks; see `Fit.serial_correlation`."""
        return self.forecast.fit.serial_correlation

    @property
    def estimates(self) -> pd.DataFrame:
        """Prior and posterior quantiles of the parameters that units share."""
        fit = self.forecast.fit
        return estimates.shared_table(fit.study, fit.posteriors, fit.plan.priors)

    @property
    def effects(self) -> pd.DataFrame:
        """What varies between individuals: typical values, spreads, shrinkage and correlations."""
        fitted = self.forecast.fit.mechanisms.items()
        return estimates.effects_table({name: own.get("effects", []) for name, own in fitted})

    @property
    def members(self) -> pd.DataFrame:
        """Which units were in calibration, and which in each holdout."""
        return breakdown.members(self.study)

    @property
    def power(self) -> pd.DataFrame:
        """How well the scored rows could have told the rivals apart; see `Forecast.power`."""
        return self._power.copy()

    @cached_property
    def _power(self) -> pd.DataFrame:
        return power_table(self.forecast.stored_draws, present=~np.isnan(self.study.y))

    def breakdown(self, by: str, bins: Bins = None) -> pd.DataFrame:
        """Scores and residuals by an input column, or by "unit", "observable" or "context".

        A number with more than ``bins`` values is cut into that many bins of equal count; by
        default, one with more than 24 values into 8. ``bins`` may also list the edges.
        """
        return self._from_samples(lambda sample, _: breakdown.breakdown(sample, by, bins))

    def vpc(
        self,
        along: str | None = None,
        by: str | None = None,
        bins: Bins = 8,
        *,
        corrected: bool = False,
    ) -> pd.DataFrame:
        """A visual predictive check: the outcomes' percentiles in bins of ``along``, by ``by``.

        ``along`` is by default the dose or time with the most values, and may be "time after dose".
        ``bins`` is their number or their edges. ``corrected`` makes it prediction-corrected.
        """
        return self._from_samples(
            lambda sample, h: breakdown.vpc(sample, h, along, by, bins, corrected)
        )

    def _from_samples(self, make: Callable[[Sample, str], pd.DataFrame]) -> pd.DataFrame:
        seed, frames = self.forecast.fit.seed, {}
        u = row_uniforms(self.study, seed)
        for (name, h), part in self.parts.items():
            if len(own := select(self.tables["points"], name, h)):
                frames[name, h] = make(Sample(self.study, part, own, u, subseed(seed, name, h)), h)
        return _stacked(frames)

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
        tree.attrs["outside"] = json.dumps(list(self.outside))
        for (name, holdout), part in self.outside.items():
            tree[f"outside/{safe(holdout)}/{safe(name)}"] = part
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
        draws = part["replicate"].values
        draws = draws[:: max(1, len(draws) // _ARVIZ_DRAWS, draws.size // 2_000_000)]
        draws = draws[: len(draws) - len(draws) % chains].reshape(chains, -1, len(rows))
        observed, replicated = xr.Dataset(), xr.Dataset()
        for label in study.noise:
            if (own := measured & (study.observables[rows] == label)).any():
                reserved = label in ("row", "chain", "draw")
                variable = f"{label}_" if reserved else netcdf.safe_name(label)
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
    def from_tree(cls, tree: xr.DataTree, forecast: ForecastData) -> "Assessment":
        safe = netcdf.safe_name
        tables = {n: netcdf.dataset_to_frame(node) for n, node in tree["tables"].children.items()}
        outside = {
            (name, h): tree[f"outside/{safe(h)}/{safe(name)}"].to_dataset()
            for name, h in json.loads(tree.attrs.get("outside", "[]"))
        }
        shared = tree["errors"].dataset["shared"].values
        return cls(forecast, tables, shared, json.loads(tree.attrs["looks"]), outside)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one netCDF file that `heldout.load` reads without any of the user's code."""
        netcdf.write(self.data, path, "assessment")

    def report(
        self,
        path: str | os.PathLike[str] = "report.html",
        *,
        title: str | None = None,
        judgements: Any = None,
        bins: Bins = 8,
    ) -> Path:
        """Write one self-contained HTML file, and return its path.

        ``judgements`` has your words for the ICH M15 table and on each mechanism's plausibility:
        a dict, or a TOML file of one. ``bins`` are those of `vpc`.
        """
        from heldout.report import write_report

        return write_report(self, path, title=title, judgements=judgements, bins=bins)

    def export(self, path: str | os.PathLike[str]) -> Path:
        """Write every table as .xlsx or a folder of CSV files, or the summary as .md or .json."""
        from heldout.report.export import export

        return export(self, path)

    def _repr_html_(self) -> str:
        from heldout.report import notebook_html

        return notebook_html(self)

    def __repr__(self) -> str:
        from heldout.report.text import as_text

        return as_text(self)
