"""Forecasts and scores of a holdout whose units have given rows.

A joint score is that of the scored and given rows together, less that of the given rows. Both go
up the usual ladder, through every mode. Single rows are averaged over the conditional draws.
"""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from heldout.arrays import Array
from heldout.display import printable
from heldout.scoring.integrals.weights import log_sum_exp
from heldout.stages.conditioned import IMPOSSIBLE, Conditioned, ModePart, conditioned, given_rows
from heldout.stages.frozen import Frozen
from heldout.stages.mode_scores import answer, score_part
from heldout.stages.predictions import predict_part
from heldout.stages.scores import Answers, Questions, Scores
from heldout.stages.tally import Tally
from heldout.study import Study
from heldout.tables.columns import listing
from heldout.tolerance import Tightening

_NEGLIGIBLE = 3.0
"""Nats below a row's tail probability at which a mode's whole share could not change it."""
_OMITTED = "a mode of the posterior that has no draws here may decide it"


def predict_given(frozen: Frozen, holdout: str) -> xr.Dataset:
    """As `predict_part`, with the mean and band that the forecast has ``_without`` given rows."""
    own, study = conditioned(frozen, holdout), frozen.bound.study
    if failed := {code: score.note for code, (draws, score) in own.units.items() if not draws}:
        names = listing(study.inputs[study.unit].cat.categories[list(failed)])
        words = f'"{frozen.bound.name}" has no forecast for {study.unit} {names}'
        warnings.warn(printable(f"{words}: {next(iter(failed.values()))}."), stacklevel=5)
    part, plain = predict_part(own, holdout), predict_part(frozen, holdout)
    plain = plain[["predicted", "band"]].sel(row=part["row"].values)
    return part.assign(predicted_without=plain["predicted"], band_without=plain["band"])


def score_given(
    frozen: Frozen,
    forecast: xr.Dataset,
    study: Study,
    holdout: str,
    u: Array,
    budget: int,
    executor: Any,
    progress: bool | None,
    units_only: bool = False,
) -> Scores:
    """As `score_part`, with each unit's ``log_score_without`` its given rows."""
    effort = budget, executor, progress
    tightening = Tightening(*map(float, forecast.attrs["tightening"]))
    accurate, asked = frozen.tightened(tightening), Questions(frozen, forecast, study, holdout, u)
    if not len(first := given_rows(study, holdout, asked.rows)):
        found = score_part(frozen, forecast, study, holdout, u, *effort, units_only)
        return replace(found, units=found.units.assign(log_score_without=found.units["log_score"]))

    def densities(rows: Array, groups: list[Array]) -> tuple[Answers, dict[str, Array]]:
        own = Questions(accurate, None, study, holdout, u, rows, [g for g in groups if len(g)])
        wanted = np.ones(own.size, bool)
        wanted[len(own.members) : own.first_group] = False
        found, figures, _ = answer(accurate, own, wanted, *effort)
        return _placed(found, own, asked, np.flatnonzero([*map(len, groups)])), figures

    groups = [] if units_only else [asked.rows[group.at] for group in asked.groups]
    before = [given_rows(study, holdout, rows) for rows in groups]
    both, figures = densities(np.union1d(asked.rows, first), [*map(np.union1d, groups, before)])
    answers = _less(both, densities(first, before)[0])
    failed = pd.Series(forecast["failed"].sel(row=asked.rows).values)
    figures["failed"] = failed.groupby(asked.unit_of_row).max().to_numpy()
    if not units_only:
        _enter_rows(answers, conditioned(frozen, holdout), tightening, asked, *effort)
        figures["log_score_without"] = densities(asked.rows, [])[0].value[: len(asked.members)]
    return asked.scores(answers, figures)


def _placed(found: Answers, own: Questions, asked: Questions, groups: Array) -> Answers:
    """Units and these ``groups`` at their places among the ``asked``. Any other scores 0."""
    units = np.searchsorted(asked.codes, own.codes)
    source = np.append(np.arange(len(units)), own.joint_entries).astype(int)
    target = np.append(units, asked.first_group + groups).astype(int)
    parts = {}
    for name, values in vars(found).items():
        by_unit = values.ndim > 1
        shape = (len(asked.members), *values.shape[1:]) if by_unit else asked.size
        parts[name] = np.full(shape, "" if values.dtype == object else 0, values.dtype)
        parts[name][units if by_unit else target] = values if by_unit else values[source]
    return Answers(**parts)


def _less(both: Answers, first: Answers) -> Answers:
    """Errors that come from the same draws partly cancel."""
    variance, shared = both.mcse**2 + first.mcse**2, both.shared - first.shared
    variance[: len(shared)] -= 2 * (both.shared * first.shared).sum(axis=1)
    with np.errstate(invalid="ignore"):
        value = np.where(np.isfinite(first.value), both.value - first.value, np.nan)
    note = np.where(np.isnan(first.value), "the given rows: " + first.note, both.note)
    return replace(
        both,
        value=value,
        mcse=np.where(np.isnan(value), np.nan, np.sqrt(np.maximum(variance, 0))),
        method=np.where(np.isnan(value), "unresolved", both.method),
        note=np.where(first.value == -np.inf, IMPOSSIBLE, note),
        evaluations=both.evaluations + first.evaluations,
        shared=shared,
        slopes=both.slopes - first.slopes,
        slope_errors=np.hypot(*(own.slope_errors.sum(axis=0) for own in (both, first)))
        * np.full((len(shared), 1), 1 / len(shared)),
    )


def _enter_rows(
    answers: Answers, whole: Conditioned, tightening: Tightening, asked: Questions, *effort: Any
) -> None:
    """Each row's own density and tail, summed over the modes by their shares in its unit."""
    parts = whole.by_mode or [ModePart(whole, np.zeros(len(whole.log_omitted)))]
    tallies = [Tally(part.frozen.tightened(tightening), asked) for part in parts]
    entries = np.arange(len(asked.members), asked.first_group)
    codes = np.tile(asked.codes[asked.unit_of_row], 2)
    shares = np.array([part.log_shares[codes] for part in parts])

    def terms() -> Array:
        return np.array([tally.answers().value[entries] for tally in tallies]) + shares

    def tails() -> Array:
        return np.tile(log_sum_exp(np.fmax(terms(), -np.inf))[len(asked.rows) :], 2)

    def refine(chosen: Array) -> None:
        for tally, own in zip(tallies, chosen, strict=True):
            tally.refine(np.isin(np.arange(asked.size), entries[own]), *effort)

    refine(heaviest := np.arange(len(parts))[:, None] == shares.argmax(axis=0))
    refine(~heaviest & (shares > tails() - _NEGLIGIBLE))
    lacking = np.isnan(terms()) & (heaviest | (shares > tails() - _NEGLIGIBLE))
    known = np.fmax(terms(), -np.inf)
    chief = np.where(lacking.any(axis=0), lacking.argmax(axis=0), known.argmax(axis=0))
    for name in ("mcse", "method", "note"):
        each = np.array([getattr(tally.answers(), name) for tally in tallies])
        getattr(answers, name)[entries] = each[chief, entries]
    answers.value[entries] = np.where(lacking.any(axis=0), np.nan, log_sum_exp(known))

    reasons = np.full(len(whole.log_omitted), "", object)
    for code, (draws, score) in whole.units.items():
        reasons[code] = "" if draws else f"the given rows: {score.note}"
    doubted = (whole.log_omitted[codes] > tails() - 1) & ~lacking.any(axis=0)
    reasons = np.where(doubted & (reasons[codes] == ""), _OMITTED, reasons[codes])
    at = entries[reasons != ""]
    answers.value[at] = answers.mcse[at] = np.nan
    answers.method[at], answers.note[at] = "unresolved", reasons[reasons != ""]
