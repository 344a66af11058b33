"""What a team asks of a holdout: how sure the ranking is, if it is good enough, what it shows."""

import re
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from heldout import views
from heldout.checks import failures
from heldout.checks.claims import JOINT_LEAD
from heldout.checks.comparison import BETTER
from heldout.checks.criteria import accepted
from heldout.checks.findings import OMNIBUS
from heldout.checks.wild import is_multiplicative
from heldout.display import METRICS, count, number
from heldout.report.blocks import Text, cell, span
from heldout.report.terms import COLUMNS
from heldout.study.challenge_text import conditioning
from heldout.tables.columns import listing

if TYPE_CHECKING:
    from heldout.stages import Assessment

_CRITERION = ["criterion", "observable", "value", "result"]
_NAMED_OBSERVABLES = 3
CHECKED = {
    "too wide": "Its intervals are too wide.",
    "too narrow": "Its intervals are too narrow.",
    "biased": "It is biased.",
    "no evidence of a fault": "The checks find no fault.",
}


def _closest(pairs: pd.DataFrame, claim: pd.Series) -> pd.Series:
    """The comparison that limits the claim: of the first with its runner-up, as a rule."""
    pairs = pairs[(pairs["mechanism"] == claim["best"]) & (pairs["metric"] == claim["metric"])]
    pairs = pairs[pairs["ranked"]].reindex(columns=[*{*pairs, "joint_difference"}])
    pairs = pairs.sort_values("difference", key=abs, kind="stable")
    if claim["verdict"] == "scores disagree":
        return pairs.sort_values("joint_difference").iloc[0]
    spans_zero = (pairs["cautious_lower"] <= 0) & (pairs["cautious_upper"] >= 0)
    doubtful = pairs[spans_zero | (pairs["joint_difference"] < JOINT_LEAD)]
    return (doubtful if claim["verdict"] == "not separated" and len(doubtful) else pairs).iloc[0]


def how_sure(pairs: pd.DataFrame, claim: pd.Series) -> list[Text]:
    verdict, best = claim["verdict"], f"“{claim['best']}”"
    if not claim["runner_up"]:
        return []
    pair, sign = _closest(pairs, claim), BETTER[claim["metric"]]
    rival, joint = f"“{pair['rival']}”", pair["joint_difference"]
    if np.isinf(pair["difference"]):
        return [Text(f"{rival} gave an outcome no chance at all.", label="How sure?")]
    kind = "rmse" if claim["metric"] == "squared_error" else "difference"
    lead = f"{cell(kind, sign * pair['difference'])} in {METRICS[claim['metric']]}"
    ends = sorted(sign * pair[["cautious_lower", "cautious_upper"]])
    if not np.isnan(ends).any():
        lead += f" (95% interval {span(kind, *ends)})"
    ahead = f"{pair['units_better']:,.0f} of {count(int(pair['n_units']), 'unit')}"
    jointly = cell("log_score", joint)
    if verdict == "too few units":
        why = (
            f"So few {'folds' if pair['counted'] == 'fold' else 'units'} support no general claim."
        )
    elif ends[0] <= 0:
        why = "The interval includes 0, so no claim is made."
    elif joint < JOINT_LEAD:
        why = f"Scored jointly, the lead is {jointly}, and a claim needs {JOINT_LEAD:g}."
    else:
        why = "That is too close to be told from chance or Monte Carlo error."
    words = {
        "separated": f"It led the next, {rival}, by {lead}, and was ahead in {ahead}.",
        "better on these outcomes": f"Scored jointly, it led the next, {rival}, by "
        f"{jointly} in log score, which is more than noise could give.",
        "scores disagree": f"Summed over units, {best} leads {rival} by {lead}. Scored jointly, "
        f"it is {cell('log_score', -joint)} behind, so neither is claimed to be better.",
    }.get(verdict, f"{best} leads {rival} by {lead}. {why}")
    return [Text(words, label="How sure?")]


def _in_words(criterion: str) -> str:
    """A criterion under the heading that the report gives its figure."""
    figure = re.match(r"\s*(\w*)(.*)", criterion, re.DOTALL)
    if figure is None or figure[1].lower() not in COLUMNS:
        return criterion
    key, rest = figure[1].lower(), figure[2].replace(">=", "≥").replace("<=", "≤")
    heading = COLUMNS[key].heading
    heading = heading if heading.isupper() or key == "brier" else heading.lower()
    return heading.replace("inside", "share inside").replace("guest", "Guest") + rest


def criteria_verdict(result: "Assessment", holdout: str | None = None) -> list[Text]:
    """On all the holdouts, or on one."""
    criteria = result.tables["criteria"]
    criteria = criteria if holdout is None else criteria[criteria["holdout"] == holdout]
    if criteria.empty:
        return []
    deciding = criteria[criteria["decides"]]
    met = accepted(criteria)
    shown = deciding if met else deciding[deciding["result"] != "met"]
    lines = []
    for (name, where), own in shown.groupby(["mechanism", "holdout"], sort=False):
        each = []
        for text, observable, value, said in own[_CRITERION].values:
            which = f"{observable}: " if observable and result.study.observable else ""
            found = said if said == failures.CANNOT_TELL else f"found {value:.4g}"
            each.append(f"{_in_words(text)} ({which}{found})")
        where = f" on {where}" if deciding["holdout"].nunique() > 1 else ""
        lines.append(f"“{name}”{where}: {listing(each, 4)}.")
    if len(untested := criteria["criterion"][~criteria["criterion"].isin(deciding["criterion"])]):
        lines.append(f"Not tested: {listing(map(_in_words, untested.unique()))}.")
    if len(lines) > 4:
        lines[4:] = ["The section on criteria has the rest."]
    if met:
        return [Text(" ".join(lines), "good", "Acceptance criteria met.")]
    return [Text(" ".join(lines), "warning", "Acceptance criteria not met.")]


def _typical_error(result: "Assessment", row: pd.Series) -> str:
    name, unit = row["observable"], f" {row['measured_in']}" if row["measured_in"] else ""
    which = f" for {name}" if result.study.observable else ""
    if pd.notna(row.get("accuracy")):
        return f"accuracy {cell('accuracy', row['accuracy'])}{which}"
    if is_multiplicative(result.study, name) and pd.notna(row.get("aafe")):
        return f"{number(row['aafe'])}-fold{which}"
    return f"RMSE {number(row['rmse'])}{unit}{which}" if pd.notna(row.get("rmse")) else ""


def good_enough(result: "Assessment", claim: pd.Series) -> list[Text]:
    """The team's criteria decide. The checks and the size of the errors say what to expect."""
    holdout, best = claim["holdout"], claim["best"]
    verdict = criteria_verdict(result, holdout)
    lines = [f"{own.label} {own.text}" for own in verdict]
    tone = verdict[0].tone if verdict else "plain"
    if best:
        summary, errors, tests = (
            views.rows_for(result, name, holdout)[lambda rows: rows["mechanism"] == best]
            for name in ("summary", "observables", "findings")
        )
        own, faults = (
            summary.iloc[0],
            tests[tests["found"]].sort_values("p_adjusted", kind="stable"),
        )
        # The omnibus checks say least about what is wrong, so they come last.
        faults = faults.sort_values("check", key=lambda c: c.isin(OMNIBUS), kind="stable")
        if own["misses"] and len(faults):
            lines.append(f"The best forecast misses the data. {faults['text'].iloc[0]}")
            tone = "warning"
        else:
            lines.append(CHECKED.get(own["uncertainty"], "Its uncertainty cannot be judged here."))
        typical = [words for _, row in errors.iterrows() if (words := _typical_error(result, row))]
        if typical:
            binary = errors.reindex(columns=["accuracy"])["accuracy"].notna().all()
            start = "It has" if binary else "Typical error:"
            lines.append(f"{start} {listing(typical, _NAMED_OBSERVABLES)}.")
    if not verdict:
        lines.append("No acceptance criteria were set.")
    return [Text(" ".join(lines), tone, "Good enough?")]


def reach(result: "Assessment", claim: pd.Series) -> list[Text]:
    study = result.study
    about, n_contexts = study.challenges[claim["holdout"]], int(claim["n_contexts"])
    what, known = about["challenge"].replace("_", " "), about["n_units_in_calibration"]
    if known and about["challenge"] == "new_individuals":
        what = "forecasts for individuals"
    first = views.main_change(study, claim["holdout"])
    if ends := about["range"] or first:
        column = (about["along"] if about["range"] else first and first["column"]) or ""
        held = f"{column} {ends['held_out']} {result.forecast.plan.column_unit(column) or ''}"
        what += f" ({held.strip()}; calibration {ends['calibration']})"
    units = f"{count(int(claim['n_units']), 'unit')} ({study.unit})"
    units += f" in {n_contexts:,} contexts" if n_contexts > 1 else ""
    units += f", {known:,} of them partly known from calibration" if known else ""
    shows = [f"How they did in a test of {what}, on {units}.", *conditioning(about)]
    limits = []  # from what is peculiar to this holdout to what holds for any
    if about["several"]:
        names = [entry["column"] for entry in filter(None, [first, *about["changed"]])]
        changed = listing(dict.fromkeys(names))
        limits.append(f"Several things changed at once ({changed}), so a miss has no single cause.")
    if claim["verdict"] == "better on these outcomes":
        limits.append(
            "The lead is on these outcomes, and says nothing of other units or conditions."
        )
    transfer = about["challenge"] in ("new_individuals", "new_context")
    if about["random"] or transfer or not study.fitted.any():
        limits.append(about["scope"])
    elif n_contexts == 1:
        limits.append(f"One {study.context or 'context'} supports no claim about another.")
    else:
        limits.append("The result speaks for these contexts, and not for others.")
    limits.append("No forecast proves a mechanism true.")
    return [Text(" ".join(shows), label="It shows"), Text(" ".join(limits), label="Not shown")]
