"""Cross-validation: fit, forecast and score once for each fold, and pool the folds."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from heldout.checks import failures, sentences
from heldout.checks.claims import Claim, claim
from heldout.checks.comparison import Comparison, UnitScores, Unranked, comparison
from heldout.checks.endpoint_tables import TABLES, EndpointSummary, summarised
from heldout.checks.joint_tables import JointScore
from heldout.checks.ranking import Summary, ranked
from heldout.checks.replication import Replication
from heldout.checks.spread import SKEW_BLOCKS, Spread, normal_blocks
from heldout.checks.tables import frame
from heldout.engines.protocol import Effort
from heldout.errors import DataError
from heldout.interrupts import interruptible
from heldout.model.mechanism import Mechanisms
from heldout.scoring.integrals.ladder import DEFAULT_BUDGET
from heldout.stages import folds as folding
from heldout.stages.assessment import Assessment
from heldout.stages.fitting import fit_each
from heldout.stages.forecast import check_scoring, revealing
from heldout.stages.planning import require_study
from heldout.stages.recording import showing_no_score
from heldout.stages.summary import select
from heldout.store import DEFAULT_STORE, StorePath
from heldout.study import Study

_WORST_FIRST = ("development", "unrecorded", "independent")
_CAVEAT = "folds share calibration data, so the interval is approximate"


def _sum(values: pd.Series) -> float:
    """Unlike a pandas sum, it keeps a NaN."""
    return float(values.to_numpy().sum())


class _Judged(NamedTuple):
    ranks: list[float]
    pairs: pd.DataFrame
    claim: Claim


@dataclass(frozen=True, repr=False)
class CrossValidation:
    """Each unit's scores from the fit that left it out.

    Every row also calibrated the other folds, so this judges a way of fitting on conditions
    like these, and is no test of one frozen fit on new data.
    """

    scheme: str
    folds: dict[str, Assessment]
    """Each is a whole result, to save or report."""
    at_random: bool = True
    """Whether the folds were drawn at random, and so are no experimental conditions."""

    def _stacked(self, table: str) -> pd.DataFrame:
        frames = [getattr(own, table) for own in self.folds.values()]
        frames = [f[f["holdout"] == name] for name, f in zip(self.folds, frames, strict=True)]
        frames = [f for f in frames if len(f)] or frames  # an empty one would spoil the types
        return pd.concat(frames, ignore_index=True).assign(validation=self.label)

    @property
    def study(self) -> Study:
        """That of the first fold. The others differ in the split and in learnt transforms."""
        return next(iter(self.folds.values())).study

    @property
    def label(self) -> str:
        return f"cross-validation, {self.scheme}"

    @property
    def points(self) -> pd.DataFrame:
        """One row per mechanism and scored row. ``holdout`` names its fold."""
        return self._stacked("points")

    @property
    def units(self) -> pd.DataFrame:
        """One row per mechanism, fold and unit."""
        return self._stacked("units")

    @property
    def contexts(self) -> pd.DataFrame:
        """One row per mechanism, fold and context, with its joint log score."""
        return self._stacked("contexts")

    @property
    def prior_sensitivity(self) -> pd.DataFrame:
        """One row per mechanism, fold and parameter. The folds' slopes add up to the total's."""
        return self._stacked("prior_sensitivity")

    @property
    def spreads(self) -> pd.DataFrame:
        """One row per mechanism and reported spread, with its forecast."""
        return self._stacked("spreads")

    @property
    def endpoints(self) -> pd.DataFrame:
        """One row per mechanism, fold, endpoint and profile."""
        return self._stacked("endpoints")

    @property
    def endpoint_means(self) -> pd.DataFrame:
        """One row per mechanism, fold, endpoint and context."""
        return self._stacked("endpoint_means")

    @property
    def endpoint_ratios(self) -> pd.DataFrame:
        """The same for each context's ratio to its reference."""
        return self._stacked("endpoint_ratios")

    @property
    def endpoint_summary(self) -> pd.DataFrame:
        """The endpoints' fold errors and coverage, over all folds."""
        rows = summarised({name: self._stacked(name).assign(holdout="") for name in TABLES})
        return frame(EndpointSummary, rows).drop(columns="holdout").assign(validation=self.label)

    @property
    def criteria(self) -> pd.DataFrame:
        """One row per mechanism, fold and acceptance criterion."""
        return self._stacked("criteria")

    @property
    def by_fold(self) -> pd.DataFrame:
        """The folds' own summaries: one row per mechanism and fold."""
        return self._stacked("summary")

    @cached_property
    def _summary(self) -> pd.DataFrame:
        points, failing, rows = self.points, failures.failing(self.units), []
        for name, own in self.by_fold.groupby("mechanism", sort=False):
            mine = points[points["mechanism"] == name]
            row = {
                "mechanism": name,
                "validation": self.label,
                "status": min(own["status"], key=_WORST_FIRST.index),
                "converged": bool(own["converged"].all()),
                "n_folds": len(own),
                "n_units": mine["unit"].nunique(),
                "n_rows": len(mine),
                "n_unresolved": int(own["n_unresolved"].sum()),
                "log_score": _sum(own["log_score"]),
                "mcse": np.sqrt(_sum(own["mcse"] ** 2)),
                "joint_log_score": _sum(own["joint_log_score"]),
                "joint_mcse": np.sqrt(_sum(own["joint_mcse"] ** 2)),
                "sum_z2": _sum(own["sum_z2"]),
                "mean_z2": _sum(own["sum_z2"]) / len(mine),
                "failed": mine["failed"].mean(),
            }
            if mine["observable"].nunique() == 1 and "accuracy" in own:
                row["accuracy"] = _sum(own["accuracy"] * own["n_rows"]) / len(mine)
            elif mine["observable"].nunique() == 1:
                errors = (mine["observed"] - mine["predicted_if_measured"])[mine["censored"] == 0]
                row["rmse"] = np.sqrt(_sum(errors**2) / len(errors)) if len(errors) else np.nan
            row["note"] = sentences.failed_draws(failing[name]) if name in failing else ""
            rows.append(row)
        return pd.DataFrame(rows)

    @property
    def summary(self) -> pd.DataFrame:
        """One row per mechanism, over all folds, with its rank in the primary score."""
        return self._summary.assign(rank=self._judged.ranks)

    @property
    def comparison(self) -> pd.DataFrame:
        """One row per metric and ordered pair, with an interval that counts the folds."""
        return self._judged.pairs.copy()

    @property
    def claim(self) -> pd.Series:
        """The ``best`` mechanism, the ``runner_up``, and the ``verdict`` on its lead."""
        own = frame(Claim, [self._judged.claim]).iloc[0]
        return own[["metric", "best", "runner_up", "verdict", "optimism"]]

    @cached_property
    def _judged(self) -> _Judged:
        summary, study = self._summary.set_index("mechanism"), self.study
        unranked = dict.fromkeys(summary.index[summary["n_unresolved"] > 0], Unranked("unresolved"))
        unranked |= dict.fromkeys(summary.index[~summary["converged"]], Unranked("unconverged"))
        # A unit that is in several folds has a score in each.
        points, units, keys = self.points, self.units, ["holdout", "unit"]
        cells = pd.MultiIndex.from_frame(units[keys]).unique()
        for table in (points, units):
            table["unit_label"] = table["unit"]
            table["unit"] = cells.get_indexer(pd.MultiIndex.from_frame(table[keys]))
        if study.context is None and self.at_random:
            points["context"] = ""
        design = Replication("fold", pd.factorize(cells.get_level_values(0))[0], designed=False)
        scores = UnitScores(study, points, units, design.counted, design.clusters)
        spreads = {name: self._spread(name) for name in summary.index}
        rows, _ = comparison(scores, "", spreads, unranked)
        pairs = sentences.worded(Comparison, rows, study).drop(columns=["holdout", "noise_margin"])
        keys = ["metric", "observable", "mechanism", "rival"]
        each = self._stacked("comparison").groupby(keys)["mcse"].agg(lambda e: np.sqrt(_sum(e**2)))
        pairs["mcse"] = each.reindex(pd.MultiIndex.from_frame(pairs[keys])).to_numpy()
        pairs["note"] = [f"{note}; {_CAVEAT}" if note else _CAVEAT for note in pairs["note"]]
        standing = summary[["status", "converged", "n_unresolved"]].to_dict("index")
        forecasts = [Summary(mechanism=name, **own) for name, own in standing.items()]
        forecasts = ranked(forecasts, scores, study.primary, None)
        return _Judged(
            [own.rank for own in forecasts],
            pairs.assign(validation=self.label),
            claim(study.primary, scores, design, forecasts, rows, [], seed=0),
        )

    def _spread(self, name: str) -> Spread:
        blocks = []
        for fold, result in list(self.folds.items())[:SKEW_BLOCKS]:
            rows = select(result.tables["points"], name, fold)["row"].to_numpy()
            part = result.parts[name, fold]
            blocks += normal_blocks(result.study, part, rows, np.zeros(len(rows), int))
        own = self._summary[self._summary["mechanism"] == name].iloc[0]
        return Spread(JointScore(own["joint_log_score"], own["joint_mcse"]), blocks)

    def report(
        self, path: str | os.PathLike[str] = "report.html", *, title: str | None = None
    ) -> Path:
        """Write one self-contained HTML file on all the folds, and return its path."""
        from heldout.report.cross_validated import write_folds

        return write_folds(self, path, title)

    def _repr_html_(self) -> str:
        from heldout.report.cross_validated import folds_html

        return folds_html(self)

    def __repr__(self) -> str:
        from heldout.report.cross_validated import folds_text

        return folds_text(self)


@interruptible()
@showing_no_score()
def cross_validate(
    study: Study,
    mechanisms: Mechanisms,
    seed: int | None = 0,
    store: StorePath = DEFAULT_STORE,
    *,
    folds: int | None = None,
    by: str | None = None,
    fold_seed: int = 0,
    leave_out: str | None = None,
    challenge: str | None = None,
    same_units: bool = False,
    budget: int = DEFAULT_BUDGET,
    allow_unconverged: bool = False,
    executor: Any = None,
    progress: bool | None = None,
    **sampling: Any,
) -> CrossValidation:
    """Score every calibration unit with a fit that left it out.

    The study's own holdouts, if it has any, stay unread, and their ``given`` does not apply to the
    folds. Transforms are learnt again in each fold, and no fold is scored until all are fitted.
    Other arguments are those of `assess`.

    Args:
        folds, by, fold_seed: Grouped K-fold: the values of ``by`` (the unit, by default) are shared
            among ``folds`` (5, by default) at random. ``seed`` does not change the folds.
        leave_out, challenge, same_units: Leave one condition out: a fold for each value of this
            column. By default ``challenge`` is worked out for each fold. ``same_units=True`` allows
            units with several values.

    Returns:
        Each fold's assessment, and the scores and comparisons over all folds.

    Examples:
        >>> folds = ho.cross_validate(study, mechanisms, leave_out="dose", store=None)
    """
    require_study(study)
    check_scoring(budget, executor, sampling.get("quick", False))
    if (leave_out is None and (challenge or same_units)) or (
        leave_out is not None and (folds is not None or by is not None)
    ):
        raise DataError(
            "The arguments mix two kinds of cross-validation.\n"
            "Give folds= and by=, or else leave_out= with challenge= and same_units=."
        )
    if leave_out is None:
        holdouts = folding.grouped(study, 5 if folds is None else folds, by, fold_seed)
        scheme = f"{len(holdouts)} folds grouped by {by or study.unit}"
    else:
        holdouts = folding.leaving_out(study, leave_out, challenge, same_units)
        scheme = f"leave one {leave_out} out"
    if study.given:
        scheme += ", with no given rows"
    studies = [folding.split(study, holdout) for holdout in holdouts]
    effort = Effort(**sampling)
    fits = fit_each(studies, mechanisms, seed, store, effort, allow_unconverged, executor, progress)

    results = {}
    for i, fit in enumerate(fits):
        name = fit.study.holdouts[-1].name
        forecast = replace(fit, for_scoring=revealing(fit.for_scoring, name)).predict()
        fold = f"{scheme}, fold {i + 1} of {len(fits)}"
        results[name] = forecast.assessed(..., budget, executor, progress, fold)
    return CrossValidation(scheme, results, at_random=leave_out is None)
