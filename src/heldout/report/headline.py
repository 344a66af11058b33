"""The first screen: what was found, how far it reaches, and whether the test was independent."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from heldout import views
from heldout.checks import failures, sentences
from heldout.checks.findings import FEWEST_UNITS
from heldout.display import METRICS, count, number
from heldout.report import answers, compared, endpoint_section
from heldout.report.blocks import (
    Block,
    Bullets,
    Fold,
    Heading,
    KeyLines,
    Picture,
    Text,
    cell,
    table,
    with_interval,
)
from heldout.report.terms import COLUMNS
from heldout.study import Study
from heldout.tables.columns import label, listing

if TYPE_CHECKING:
    from heldout.stages import Assessment

MOST_FIGURES = 8
"""Figures are drawn for this many observables, and for as many holdouts. Tables cover them all."""
_NAMED, _MOST_CAUTIONS = 3, 8
STATUS = {
    "independent": ("good", "Independent test."),
    "development": ("warning", "Development result, not an independent test."),
    "unrecorded": ("warning", "Not known to be an independent test."),
}


def outcomes(study: Study) -> str:
    return listing(study.noise, 4) if study.observable else study.outcome


def title(result: "Assessment") -> str:
    for look in result.looks.values():
        if "cross_validation" in look:
            return f"Cross-validation, {look['cross_validation']}: {outcomes(result.study)}"
    return f"Held-out assessment: {outcomes(result.study)}"


def verdict_in_words(
    claim: pd.Series, ranks: pd.Series, counted: str, few: str
) -> tuple[str, bool]:
    """The start of a headline on so many ``counted``, and whether it names one mechanism."""
    best, field = claim["best"], "" if ranks.notna().all() else " of those ranked"
    words = {
        "separated": f"“{best}” forecast these {counted} best{field}",
        "better on these outcomes": f"“{best}” forecast these outcomes best{field}",
        "scores disagree": "The sum over units and the joint score favour different mechanisms",
        "not separated": f"These {counted} do not single out one mechanism",
        "too few units": f"With {few}, no general claim can be made",
        "one candidate": f"“{best}” is the only mechanism ranked",
        "not ranked": "No mechanism can be ranked",
        "no outcomes": "Not scored",
    }[claim["verdict"]]
    return words, claim["verdict"] in ("separated", "better on these outcomes", "one candidate")


def headline(result: "Assessment", holdout: str) -> str:
    """The claim's verdict in a sentence."""
    claim = views.rows_for(result, "claims", holdout).iloc[0]
    summary = views.rows_for(result, "summary", holdout).set_index("mechanism")
    best, units = claim["best"], count(int(claim["n_units"]), "held-out unit")
    few = units if claim["n_units"] < FEWEST_UNITS else f"so few groups among these {units}"
    words, alone = verdict_in_words(claim, summary["rank"], units, few)
    if failed := views.failing(result, holdout).get(best):
        words += f", but {failed}" if alone else f", and even in the first, {failed}"
    elif best and summary.loc[best, "misses"]:
        words += ", but it misses the data" if alone else ", and even the first misses the data"
    return words + ("." if claim["as_planned"] else ". This ranking is not on the planned score.")


def _status(result: "Assessment", holdout: str) -> Text:
    look, summary = result.looks[holdout], views.rows_for(result, "summary", holdout)
    words, outside = look["reason"], summary["mechanism"][~summary["fitted_here"]]
    if len(outside) and look["status"] == "independent":
        words += f" The record does not cover what was forecast elsewhere: {listing(outside)}."
    if "cross_validation" in look and look["status"] == "independent":
        return Text(words, "good", "One fold, not an external test.")
    return Text(words, *STATUS[look["status"]])


def holdout_ranking(result: "Assessment", holdout: str) -> list[Block]:
    observable = views.rows_for(result, "observables", holdout).iloc[0]
    return ranking(result.study, views.standings(result, holdout), observable, "uncertainty")


def ranking(study: Study, rows: pd.DataFrame, observable: pd.Series, last: str) -> list[Block]:
    """`views.standings` as a table. ``observable`` has the unit or prevalence of a lone one."""
    compared = rows["difference"].notna().any()
    kind = "rmse" if study.primary == "squared_error" else "difference"
    gaps = [with_interval(kind, *own) for own in rows[["difference", "lower", "upper"]].values]
    rows["difference"] = ["first" if compared else "", *gaps[1:]]
    rows.loc[rows["rank"].isna(), "difference"] = "not ranked"
    rows.loc[~rows["converged"], "difference"] = "did not converge"
    unresolved = rows["n_unresolved"] > 0
    rows["log_score"] = rows["log_score"].astype(object).mask(unresolved, "unresolved")
    scores = ["log_score", *(["sum_z2"] if study.primary == "sum_z2" else [])]
    if "joint_method" in rows and rows["n_units"].max() > 1:
        lacking = rows["joint_method"] == "unresolved"
        rows["joint_log_score"] = rows["joint_log_score"].astype(object).mask(lacking, "unresolved")
        scores.insert(1, "joint_log_score")
    binary = "accuracy" in rows and rows["accuracy"].notna().any()
    errors = ["brier", "accuracy"] if binary else ["rmse", "coverage_95"]
    unit = f" ({observable['measured_in']})" if observable["measured_in"] else ""
    caption = "A higher log score is a better forecast."
    if compared:
        caption += (
            f" A difference in {METRICS[study.primary]} whose interval includes 0 supports no "
            "general claim."
        )
    if binary:
        caption += (
            f" Accuracy calls a probability of {study.threshold:g} or more positive; "
            f"{observable['prevalence']:.1%} of these outcomes are."
        )
    columns = ["rank", "mechanism", *scores, "difference", *errors, last]
    headings = {"rmse": f"RMSE{unit}"}
    return table(rows, columns, caption, headings, keep=["rank", "log_score"])


def _uninformed(result: "Assessment", name: str, holdout: str) -> list[str]:
    """What moves a forecast but was not informed: as combinations, where the result has any."""
    for column, rows in (("combination", result.combinations), ("parameter", result.parameters)):
        own = (rows["mechanism"] == name) & (rows["holdout"] == holdout) & rows["uninformed"]
        if own.any():
            return list(rows[column][own])
    return []


def _given(result: "Assessment", holdout: str) -> list[Block]:
    if holdout not in result.study.given:
        return []
    rows = result.given
    rows = rows[(rows["holdout"] == holdout) & rows["metric"].isin(["log_score", "rmse", "brier"])]
    return given_rows(result, rows)


def given_rows(result: "Assessment", rows: pd.DataFrame) -> list[Block]:
    """Some of `Assessment.given` as a table."""
    figures = rows[["metric", "value", "without", "lower", "upper"]].values
    shown = rows.assign(
        metric=[COLUMNS[metric].heading for metric in rows["metric"]],
        value=[cell(metric, value) for metric, value, *_ in figures],
        without=[cell(metric, without) for metric, _, without, *_ in figures],
        difference=[with_interval(own[0], own[1] - own[2], *own[3:]) for own in figures],
    )
    observable = ["observable"] if result.study.observable else []
    return table(
        shown,
        ["mechanism", *observable, "metric", "value", "without", "difference"],
        "What the given rows add. In brackets: the 95% interval over units.",
        {"metric": "Figure", "value": "With given rows", "difference": "Change"},
    )


def _weak_test(result: "Assessment", holdout: str) -> list[str]:
    power = result.power
    return list(power["note"][(power["holdout"] == holdout) & power["weak"]].unique())


def cautions(result: "Assessment", holdout: str) -> list[str]:
    """What limits the claim, beyond what its own text says."""
    lines = []
    scored = views.rows_for(result, "points", holdout)["observable"]
    found = result.serial_correlation.query("found")
    streaks = found[found["observable"].isin(scored)].groupby("observable")["mechanism"].size()
    if len(everywhere := streaks.index[streaks == len(result.forecast.fit.posteriors)]):
        lines.append(
            f"Under every mechanism, calibration residuals of {listing(everywhere)} run in "
            "streaks, so log scores may overstate the evidence; see the calibration fit."
        )
    about: dict[str, list[str]] = {}
    for name in views.standings(result, holdout)["mechanism"]:
        for words in _about_one(result, name, holdout):
            about.setdefault(words, []).append(f"“{name}”")
    each = [f"{listing(names, _NAMED)}: {words}." for words, names in about.items()]
    if len(each) > _MOST_CAUTIONS + 1:
        rest = len(each) - _MOST_CAUTIONS
        each[_MOST_CAUTIONS:] = [f"{rest} more such remarks: see the parameters and diagnostics."]
    return lines + each


def _about_one(result: "Assessment", name: str, holdout: str) -> Iterator[str]:
    yield from (note.removesuffix(".") for note in result.forecast.plan.notes(name))
    unfitted = result.parts[name, holdout].attrs.get("prior_only", "").splitlines()
    if unfitted:
        yield f"integrated over the prior, since only the holdout has them: {listing(unfitted, 8)}"
    vague = [each for each in _uninformed(result, name, holdout) if each not in unfitted]
    if vague and result.study.fitted.any():
        yield (
            f"the forecast depends on {listing(vague, 4)}, of which calibration taught little, so "
            "it rests on the prior"
        )
    if posterior := result.forecast.fit.posteriors.get(name):
        modes, weights = posterior.diagnostics.modes, posterior.diagnostics.weights
        if len(weights) > 1:
            yield (
                f"its forecast mixes {len(weights)} modes of its posterior, with weights of "
                f"{listing([number(w, 2) for w in weights], 8)}; see the diagnostics"
            )
        elif len(modes) > 1 and not weights:
            yield (
                f"its posterior has {len(modes)} separate modes, which were not weighed; see the "
                "diagnostics"
            )
    units = views.rows_for(result, "units", holdout)
    if (failed := failures.Failures.of(units[units["mechanism"] == name])).worst > 0:
        yield sentences.failed_draws(failed)


def wild_values(result: "Assessment") -> list[Block]:
    """Names the outcomes that figures draw at their edge."""
    study, each = result.study, []
    for row in np.flatnonzero(views.wild(result)):
        name, inputs = study.observables[row], study.inputs.iloc[row]
        where = [f"{c} {label(inputs[c])}" for c in dict.fromkeys([study.unit, study.time]) if c]
        where += [f"row {row}", "calibration" if study.calibration[row] else "held out"]
        value = f"{number(study.y[row])} {study.measured_in.get(name) or ''}".strip()
        each.append(f"{name} {value} ({', '.join(where)})")
    words = (
        f"{listing(each, _NAMED)}. Check the records. Figures mark such a value with a cross at "
        "the edge, and fits and scores count it as it stands."
    )
    return [Text(words, "warning", "Far from all the rest:")] if each else []


def _overview(result: "Assessment") -> list[Block]:
    """With several holdouts, every verdict and status comes before any detail."""
    rows = result.tables["claims"][["holdout"]].copy()
    if len(rows) < 2:
        return []
    status = {name: look["status"] for name, look in result.looks.items()}
    rows["status"] = [status.get(name, "unscored") for name in rows["holdout"]]
    rows["headline"] = [headline(result, name) for name in rows["holdout"]]
    return table(rows, rows.columns)


def _holdout(result: "Assessment", holdout: str, drawn: bool) -> list[Block]:
    claim = views.rows_for(result, "claims", holdout).iloc[0]
    lines = [
        *answers.how_sure(views.rows_for(result, "comparison", holdout), claim),
        *answers.good_enough(result, claim),
        *answers.reach(result, claim),
    ]
    words = "The held-out data and their forecasts. Bands are those of the first in the table."
    found: list[Block] = [
        Heading(f"Holdout: {holdout}", result.looks[holdout]["status"]),
        Text(headline(result, holdout), "lead"),
        _status(result, holdout),
        KeyLines(lines, Picture("held_out", words, {"holdout": holdout}) if drawn else None),
        *holdout_ranking(result, holdout),
        *_given(result, holdout),
        *endpoint_section.summary(result, holdout),
    ]
    # Format 1 has the claim only as a whole.
    said = claim["cautions"].splitlines() if "cautions" in claim else [claim["text"]]
    if said := [*said, *_weak_test(result, holdout), *cautions(result, holdout)]:
        for name in result.tables["summary"]["mechanism"].unique():
            said = [line.replace(f'"{name}"', f"“{name}”") for line in said]
        found.append(Bullets(said))
    return (
        [*found, Fold("The claim in full", [Text(claim["text"])])] if "cautions" in claim else found
    )


def first_screen(result: "Assessment") -> list[Block]:
    question = result.study.question
    found: list[Block] = [Text(question, label="Question.")] if question else []
    found += _overview(result)
    scored = views.scored_holdouts(result)
    found += answers.criteria_verdict(result) if len(scored) > 1 else []
    for position, holdout in enumerate(scored):
        found += _holdout(result, holdout, position < MOST_FIGURES)
    return found + wild_values(result)


def blocks(result: "Assessment") -> list[Block]:
    """What stands for the report in a terminal, a notebook or Markdown."""
    return first_screen(result) + compared.in_brief(result)
