"""Each mechanism's parameters, as population modellers lay them out."""

import re

import numpy as np
import pandas as pd

from heldout import views
from heldout.checks.combinations import UNINFORMED
from heldout.display import MISSING
from heldout.report.blocks import Block, Fold, Heading, Picture, Text, cell, table, with_interval
from heldout.stages import Assessment, estimates

_UNINFORMED = "moves the forecast, yet uninformed"
_TOGETHER = "in an uninformed combination"
_LONG_NUMBER = re.compile(r"(?<![\w.])\d{1,2}\.\d{4,}")
_MUCH_SHRINKAGE = 0.3
"""Past this, individuals' estimates hide or feign relations (Savic and Karlsson 2009)."""
_ENDS = ["median", "lower", "upper"]


def _shown(kind: str, figures: np.ndarray) -> str:
    return MISSING if np.isnan(figures[0]) else with_interval(kind, *figures)


def _population(rows: pd.DataFrame) -> list[Block]:
    lines = []
    for (name, by), own in rows.groupby(["parameter", "varies_by"], sort=False):
        figures = dict(zip(own["figure"], own[_ENDS].to_numpy(float), strict=True))
        spread, kind = ("CV", "percent") if "CV" in figures else ("SD", "median")
        known, shrinkage = not np.isnan(figures[spread][0]), figures["shrinkage"][0]
        note = "individual estimates say little" if shrinkage > _MUCH_SHRINKAGE else ""
        if not known:
            note = "too heavy-tailed for an SD" if np.isnan(shrinkage) else "its prior is fixed"
        lines.append(
            {
                "parameter": name,
                "varies_by": by,
                "typical": _shown("median", figures["typical"]),
                "spread": f"{spread} {_shown(kind, figures[spread])}" if known else MISSING,
                "shrinkage": shrinkage,
                "note": note,
            }
        )
    caption = "What varies between individuals. In brackets: 95% posterior intervals."
    found = table(pd.DataFrame(lines), lines[0] if lines else [], caption)
    pairs = rows[rows["figure"] == "correlation"]
    pairs = pairs.assign(correlation=[_shown("r", own) for own in pairs[_ENDS].to_numpy(float)])
    caption = "Any other pair is independent in this mechanism."
    return found + table(pairs, ["parameter", "other", "correlation"], caption)


def _learnt(rows: pd.DataFrame, name: str, key: str) -> pd.DataFrame:
    """One mechanism's figures over all the holdouts."""
    own = rows[rows["mechanism"] == name].groupby(key, sort=False)
    learnt = own.agg({"contraction": "first", "uninformed": "any"})
    contraction = learnt["contraction"].astype(float).clip(lower=0)
    note = np.where(contraction >= UNINFORMED, _TOGETHER, _UNINFORMED)
    return learnt.assign(contraction=contraction, note=np.where(learnt["uninformed"], note, ""))


def _shared(result: Assessment, name: str, rows: pd.DataFrame) -> list[Block]:
    single = _learnt(result.tables["parameters"], name, "parameter")
    rows = rows.join(single, on="parameter")
    before = rows[["prior_median", "prior_lower", "prior_upper"]].to_numpy(float)
    rows = rows.assign(
        prior=rows["prior"].str.replace(_LONG_NUMBER, lambda n: f"{float(n[0]):.3g}", regex=True),
        before=[_shown("median", own) for own in before],
        after=[_shown("median", own) for own in rows[_ENDS].to_numpy(float)],
        note=rows["note"].fillna(""),
    )
    columns = ["parameter", "prior", "before", "after", "contraction", "note"]
    caption = (
        "The shared parameters, in the units that the mechanism gives them. A prior's median and "
        "interval are from random draws, and so approximate."
    )
    several = _learnt(result.combinations, name, "combination").drop(single.index, errors="ignore")
    words = "Parameters that calibration informed, or left uninformed, only together."
    together = table(several.reset_index(), ["combination", "contraction", "note"], words)
    if together and not several["uninformed"].any():
        together = [Fold("Combinations of parameters", together)]
    return table(rows, columns, caption, most=150) + together


def _against_covariates(result: Assessment, name: str) -> list[Block]:
    fit = result.forecast.fit
    if estimates.against_covariates(fit.study, fit.mechanisms[name].get("effects", []))[1].empty:
        return []
    words = (
        f"The effects of calibration individuals under “{name}”, against their covariates. A "
        f"trend is a relation that it lacks. Shrinkage over {cell('shrinkage', _MUCH_SHRINKAGE)} "
        "can hide or feign one."
    )
    return [Picture("effects", words, {"mechanism": name})]


def blocks(result: Assessment) -> list[Block]:
    shared, effects, fit = result.estimates, result.effects, result.forecast.fit
    if shared.empty and effects.empty:
        return [Text("No mechanism has a fitted parameter that units share.", "note")]
    found: list[Block] = []
    for name in (name for name in views.best_first(result) if name in fit.posteriors):
        own = _population(effects[effects["mechanism"] == name])
        own += _shared(result, name, shared[shared["mechanism"] == name])
        if own and found:
            found.append(Fold(name, own))
        elif own:
            found += [Heading(name), *own, *_against_covariates(result, name)]
    if shared["mechanism"].isin(views.best_first(result)[: views.MOST_DRAWN]).any():
        words = "Posterior 50% and 95% intervals, over the prior. Units' own effects are left out."
        found.append(Fold("Priors and posteriors, as a figure", [Picture("parameters", words)]))
    return found
