"""A cross-validation as text and as a page."""

import os
from collections import Counter
from pathlib import Path

import pandas as pd

from heldout import views
from heldout.checks.accuracy import is_binary
from heldout.display import METRICS, count, number
from heldout.report import answers, compared, endpoint_section, headline, page, text, verification
from heldout.report.blocks import (
    Block,
    Bullets,
    Facts,
    Fold,
    Heading,
    KeyLines,
    Picture,
    Section,
    Text,
    table,
)
from heldout.stages import Assessment
from heldout.stages.crossvalidation import CrossValidation
from heldout.tables.columns import listing

_MOST_DRAWN, _MOST_CAUTIONS, _MOST_LISTED, _NAMED = 16, 6, 200, 3


def _first(cv: CrossValidation) -> Assessment:
    return next(iter(cv.folds.values()))


def _of_folds(n: int, cv: CrossValidation) -> str:
    return f"{n:,} of {count(len(cv.folds), 'fold')}"


def _by_fold(cv: CrossValidation, name: str) -> pd.DataFrame:
    rows = cv.by_fold
    return rows[rows["mechanism"] == name].set_index("holdout")


def _standings(cv: CrossValidation) -> pd.DataFrame:
    """With figures that are means over rows, pooled from the folds' own."""
    rows, each = views.in_rank_order(cv.summary, cv.comparison, cv.study.primary), cv.by_fold
    names = each["mechanism"]
    means = each.filter(["coverage_95", "brier"]).mul(each["n_rows"], axis=0)
    means = means.groupby(names).agg(lambda own: own.sum(skipna=False))
    pooled = means.div(each["n_rows"].groupby(names).sum(), axis=0).assign(
        folds_missed=each["misses"].groupby(names).sum(),
        joint_method=each["joint_method"].eq("unresolved").groupby(names).any(),
    )
    pooled["joint_method"] = pooled["joint_method"].map({True: "unresolved", False: ""})
    return rows.join(pooled, on="mechanism")


def _ranking(cv: CrossValidation) -> list[Block]:
    study, name = cv.study, next(iter(cv.study.noise))
    share = cv.points["observed"].mean() if is_binary(study, name) else None
    lone = pd.Series({"measured_in": study.measured_in.get(name), "prevalence": share})
    return headline.ranking(study, _standings(cv), lone, "folds_missed")


def _headline(cv: CrossValidation) -> str:
    claim, folds = cv.claim, count(len(cv.folds), "fold")
    words, alone = headline.verdict_in_words(claim, cv.summary["rank"], folds, folds)
    if missed := _by_fold(cv, claim["best"])["misses"].sum():
        who = "but it" if alone else "and even the first"
        words += f", {who} misses the data in {missed:,} of them"
    return f"{words}."


def _status(cv: CrossValidation) -> Text:
    status = cv.summary["status"].iloc[0]
    looks = (fold.looks[name] for name, fold in cv.folds.items())
    look = next(look for look in looks if look["status"] == status)
    reason = look["reason"]
    if status == "independent":
        reason = reason.removeprefix(f"Cross-validation, {look.get('cross_validation')}. ")
        return Text(reason, "good", "Not an external test.")
    return Text(reason, *headline.STATUS[status])


def _criteria(cv: CrossValidation, best: str) -> Text:
    """The first over all folds is judged in each, whichever came first there."""
    rows = cv.criteria.query("mechanism == @best")
    unmet = rows["holdout"][rows["result"] != "met"].unique()
    lines = []
    if len(unmet):
        where = f"{_of_folds(len(unmet), cv)}: {listing(unmet, _NAMED)}"
        lines.append(f"Acceptance criteria not met in {where}.")
    elif len(rows):
        lines.append(f"Acceptance criteria met in {_of_folds(rows['holdout'].nunique(), cv)}.")
    if untested := sorted(set(cv.study.criteria) - set(rows["criterion"])):
        lines.append(f"Not tested: {listing(untested)}.")
    words = " ".join(lines) or "No acceptance criteria were set."
    return Text(words, "warning" if len(unmet) or untested else "plain")


def _good_enough(cv: CrossValidation, best: str) -> Text:
    own, criteria = _by_fold(cv, best), _criteria(cv, best)
    missed, others = own.index[own["misses"]], own["uncertainty"][~own["misses"]]
    lines = []
    if len(missed):
        lines.append(f"The best forecast misses the data in {_of_folds(len(missed), cv)}:")
        lines.append(f"{listing(missed, _NAMED)}. By chance, a right one does in up to 5%.")
    for words, these in {
        "The checks find no fault": others == "no evidence of a fault",
        "Its intervals are too wide": others == "too wide",
        "Its uncertainty cannot be judged": ~others.isin(answers.CHECKED),
    }.items():
        lines += [f"{words} in {_of_folds(these.sum(), cv)}."] if these.any() else []
    tone = "warning" if len(missed) else criteria.tone
    return Text(" ".join([*lines, criteria.text]), tone, "Good enough?")


def _cautions(cv: CrossValidation) -> list[str]:
    claim, summary, lines = cv.claim, cv.summary, []
    if claim["runner_up"]:
        ranks = _by_fold(cv, claim["best"])["rank"]
        if len(behind := ranks.index[ranks > 1]):
            lines.append(
                f"“{claim['best']}” was not first in {_of_folds(len(behind), cv)}: "
                f"{listing(behind, _NAMED)}."
            )
    if claim["optimism"] > 0:
        lines.append(
            f"The best of {summary['rank'].count()} candidates looks better than it is, here by up "
            f"to {number(claim['optimism'])} in {METRICS[claim['metric']]} on average; confirm it "
            "on a holdout that played no part in the choice."
        )
    lines += [
        f"In “{name}”, {note}; only its log score counts them."
        for name, note in summary[["mechanism", "note"]].values
        if note
    ]
    seen = Counter(
        line for name, fold in cv.folds.items() for line in headline.cautions(fold, name)
    )
    for line, n in seen.most_common(_MOST_CAUTIONS):
        lines.append(
            f"In {_of_folds(n, cv)}: {line.replace('; see the ', '; the folds report their ')}"
        )
    if len(seen) > _MOST_CAUTIONS:
        lines.append(f"The folds' own reports have {len(seen) - _MOST_CAUTIONS:,} more remarks.")
    return lines


def _first_screen(cv: CrossValidation) -> list[Block]:
    claim, study, summary = cv.claim, cv.study, cv.summary
    lines = answers.how_sure(cv.comparison, claim)
    lines += [_good_enough(cv, claim["best"])] if claim["best"] else []
    units = f"{count(int(summary['n_units'].iloc[0]), 'unit')} ({study.unit})"
    shows = f"How each way of fitting does on conditions like these, over {units}."
    limits = (
        "Every row also calibrated other folds, so no frozen fit was tested, and intervals are "
        "approximate. No forecast proves a mechanism true."
    )
    lines += [Text(shows, label="It shows"), Text(limits, label="Not shown")]
    words = "How far each rival fell behind the first in the table, fold by fold."
    picture = Picture("fold_differences", words, of=cv) if len(summary) > 1 else None
    found: list[Block] = [Text(study.question, label="Question.")] if study.question else []
    found += [
        Heading(f"Cross-validation: {cv.scheme}", summary["status"].iloc[0]),
        Text(_headline(cv), "lead"),
        _status(cv),
        KeyLines(lines, picture),
        *_ranking(cv),
        *endpoint_section.summary_table(_first(cv), cv.endpoint_summary, _MOST_LISTED),
    ]
    return [*found, Bullets(cautions)] if (cautions := _cautions(cv)) else found


def _each_fold(cv: CrossValidation) -> list[Block]:
    leader = _standings(cv)["mechanism"].iloc[0]
    own, every = _by_fold(cv, leader), cv.by_fold
    own["first"] = every[every["rank"] == 1].groupby("holdout")["mechanism"].agg(", ".join)
    columns = ["left_out", "n_units", "n_rows", "first", "log_score", "rmse", "coverage_95"]
    caption = f"The figures are those of “{leader}”."
    found = table(
        own.reset_index(names="left_out"), [*columns, "uncertainty"], caption, most=_MOST_LISTED
    )
    worst = (own["log_score"] / own["n_rows"]).sort_values(na_position="first")
    drawn = set(worst.index[:_MOST_DRAWN])
    words = "The left-out data and their forecasts. Bands are those of this fold's first."
    for name, fold in cv.folds.items():
        if name in drawn:
            faults = views.rows_for(fold, "findings", name).query("found")
            blocks: list[Block] = [
                Picture("held_out", words, {"holdout": name}, views.leading(fold)),
                *headline.wild_values(fold),
                *headline.holdout_ranking(fold, name),
                Facts(list(faults.groupby("mechanism", sort=False)["text"].agg(" ".join).items())),
            ]
            found.append(Fold(name, blocks))
    rest = "Each fold also has a whole report of its own, with its parameters and diagnostics."
    if len(drawn) < len(own):
        rest = f"Figures are for the {len(drawn)} folds that “{leader}” forecast worst. {rest}"
    return [*found, Text(rest, "note")]


def _printed(cv: CrossValidation) -> list[Block]:
    return _first_screen(cv) + compared.in_brief(_first(cv))


def folds_text(cv: CrossValidation) -> str:
    return text.plain_text(_printed(cv))


def folds_html(cv: CrossValidation) -> str:
    return page.fragment(_first(cv), _printed(cv))


def write_folds(cv: CrossValidation, path: str | os.PathLike[str], title: str | None) -> Path:
    """Write the page, and return its path."""
    page.check_target(path)
    sections = [
        Section("result", "Result", _first_screen(cv)),
        Section("compared", "What was compared", compared.blocks(_first(cv))),
        Section("folds", "Each fold", _each_fold(cv)),
    ]
    shown = [block for section in sections for block in section.blocks]
    sections.append(Section("definitions", "Definitions", verification.definitions(shown), True))
    title = title or f"Cross-validated assessment: {headline.outcomes(cv.study)}"
    return page.write_page(_first(cv), path, title, sections)
