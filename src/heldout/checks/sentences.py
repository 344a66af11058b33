"""The words for what checks found. Each function turns one record's facts into its note or text."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from heldout.checks import lead_sentences
from heldout.checks.accuracy import ErrorInterval, ObservableErrors
from heldout.checks.claims import Claim
from heldout.checks.comparison import CalibrationFit, Comparison, Unranked
from heldout.checks.failures import Failures
from heldout.checks.findings import LEVEL, OMNIBUS, Finding
from heldout.checks.lead_sentences import figure, joined
from heldout.checks.ranking import Summary
from heldout.checks.tables import TableRow, frame
from heldout.display import METRICS, count, number
from heldout.study import Study
from heldout.study.challenge_text import conditioning

_ROWS_FOR_A_PERCENTAGE = 50
_BY_ROWS = "a sum over rows, not the planned joint score"


def percent(share: float) -> str:
    """The share as a percentage to two digits, such as ``93%`` or ``0.25%``."""
    return f"{100 * share:.2g}%" if share < 0.995 else f"{100 * share:.5g}%"


def failed_draws(failures: Failures) -> str:
    """``93% of draws gave no prediction``, with where if the units differ."""
    words = f"{percent(failures.worst)} of draws gave no prediction"
    if 0 < failures.n_over < failures.n_units:
        return f"up to {words}, in {failures.n_over} of {failures.n_units} units"
    return words if percent(failures.least) == percent(failures.worst) else f"up to {words}"


def _unranked(why: Unranked, study: Study) -> str:
    share = f"{why.n_unresolved} of {why.n_units} units unresolved"
    return {
        "unconverged": "did not converge",
        "unresolved": f"has {share}" if why.n_units else "has unresolved units",
        "failed": f"has too many failed draws for {study.primary}",
        "unscored": f"has no {study.primary}",
        "impossible": "gave an outcome no chance at all",
    }[why.reason]


def _round(size: float) -> str:
    """Two digits, but 120 is not written as 1.2e+02."""
    return f"{size:.2g}" if size < 99 else number(size, 2)


def _finding(row: Finding, study: Study) -> Iterator[str]:
    size, name, axis = row.effect.size, row.effect.observable, row.effect.axis
    of = f"of {name}" if name else "across observables"
    way, side = ("under", "above") if row.effect.positive else ("over", "below")
    if not row.found:
        return
    match row.check:
        case "sum_z2":
            yield f"Errors are larger than forecast: mean z² is {number(size)},"
            yield "where 1 is expected."
        case "mahalanobis":
            yield "Taken together, the outcomes form a pattern that the forecast does not produce."
        case "bias":
            own, every = row.effect.rows
            share = f"{own} of {every}" if every < _ROWS_FOR_A_PERCENTAGE else f"{size:.0%} of"
            yield f"Steady {way}-prediction {of}: {share} rows lie {side} the median."
        case "spread" if row.fault == "biased":
            start = f"On average, {name} is" if name else "Averaged over observables, outcomes are"
            yield f"{start} {way}-predicted by {_round(size)} forecast SDs."
        case "spread":
            start = f"Intervals for {name}" if name else "Across observables, intervals"
            yield f"{start} are {row.fault}: errors are {_round(size)} times as forecast."
        case "trend":
            way = "climbs" if row.effect.positive else "falls"
            yield f"As {axis} rises, {name} {way} relative to its forecast."
        case "growth":
            yield f"The error in {name} grows with {axis}, faster than the forecast's uncertainty."
        case "one_unit" | "one_observable":
            what = "the sum of z²" if row.effect.of_z else "the squared quantile residuals"
            kind, (own, every) = row.check.removeprefix("one_"), row.effect.rows
            yield f"The {kind} {row.subject} carries {size:.0%} of {what},"
            yield f"with {own} of {every} rows."
        case "sd_level":
            yield f"The reported spreads of {name} are typically {_round(size)} times as forecast."
        case "sd_pattern":
            yield f"The reported spreads of {name} differ between rows more than the noise allows:"
            yield "they are from {:.2g} to {:.2g} times as forecast.".format(*row.effect.span)
        case "failed_draws" if row.effect.failures:
            yield f"The checks cannot clear this forecast: {failed_draws(row.effect.failures)}."
        case _:
            raise NotImplementedError(f"The check {row.check} has no sentence.")


def _summary(row: Summary, study: Study) -> Iterator[str]:
    if row.failures is None:
        yield "no outcomes yet"
        return
    if not row.as_planned:
        yield f"the rank is by {_BY_ROWS}"
    if row.unranked:
        yield f"not ranked: it {_unranked(row.unranked, study)}"
    if row.whole.joint_method == "unresolved" and row.joint and not row.n_unresolved:
        yield f"no joint score: {row.whole.joint_note}"
    if row.failed > 0:
        yield f"{row.failed:.2%} of draws failed"
    if row.failures.too_many:
        yield f"no verdict: {failed_draws(row.failures)}"
    if row.n_censored:
        yield (
            f"{row.n_censored} censored rows enter z² as draws from beyond the limit, and errors "
            "of the prediction are over measured rows"
        )
    if lacking := row.residuals.rows_without_z:
        yield f"no sum of z²: {lacking} rows have a forecast with no variance"
    if not row.joint:
        yield "no p-values: a mean and SD give no joint replicates"
    if row.scored_by == "rows":
        yield "the log score is a sum over rows"
    if not row.fitted_here:
        yield "not fitted here"


def _observable(row: ObservableErrors, study: Study, folds: bool = True) -> Iterator[str]:
    if row.withheld:
        yield (
            "no RMSE or fold errors: "
            + {
                "ordinal": "grades have an order, and no distances",
                "event times": "the times that were seen are the shorter ones",
                "unknown limits": "rows are censored at various limits, and those of measured rows "
                "are unknown",
            }[row.withheld]
        )
        return
    if row.n_measured < row.n_rows:
        yield f"errors are over the {row.n_measured} measured rows of {row.n_rows}"
        yield "each is set against its forecast given that it was measured"
    if row.n_unpredicted:
        yield f"{row.n_unpredicted} rows have no prediction"
    threshold, share = row.binary_errors.threshold, row.binary_errors.prevalence
    if row.binary and row.n_measured:
        yield f"a probability of {threshold:g} or more is called positive; prevalence {share:.3g}"
        if share in (0, 1):
            yield "AUC needs both outcomes"
    elif folds and row.n_measured and not row.n_fold:
        yield "fold errors need outcomes that are mostly positive"
    elif folds and row.n_fold < row.n_measured:
        yield f"fold errors are over the {row.n_fold} positive outcomes"


def _interval(row: ErrorInterval, study: Study) -> Iterator[str]:
    if row.source:
        yield from _observable(row.source, study, folds=False)
    if row.counted != study.unit:
        yield f"the interval resamples whole values of {row.counted}"
    if np.isnan(row.lower) and not np.isnan(row.value):
        yield "no interval: " + ("too few units" if np.isfinite(row.value) else "not finite")


def _comparison(row: Comparison, study: Study) -> Iterator[str]:
    total = row.total
    yield from (f'"{name}" {_unranked(why, study)}' for name, why in row.unranked.items())
    yield from (f'in "{name}", {failed_draws(own)}' for name, own in row.partial.items())
    if not row.as_planned:
        yield _BY_ROWS
    if row.n_not_finite:
        yield f"the difference is not finite in {row.n_not_finite} of {total.n_units} units"
    elif total.n_units == 1:
        yield "one unit gives no interval"
    elif total.n_units == 2:
        yield f"two units support no general claim: {joined(f'{d:.4g}' for _, d in row.by_unit)}"
    if total.few_events:
        yield "too few units differ in outcome for the t interval: read the cautious one"
    elif total.only_skew_reaches_zero:
        yield "the t interval may be too short on one side: read the cautious one"


def _calibration_fit(row: CalibrationFit, study: Study) -> Iterator[str]:
    if not row.converged:
        yield "did not converge"
    if row.n_unreliable:
        yield f"Pareto k is high in {row.n_unreliable} of {row.n_rows} rows, whose LOO may flatter"


def _claim(row: Claim, study: Study) -> Iterator[str]:
    if row.verdict == "no outcomes":
        yield f'The holdout "{row.holdout}" has no outcomes yet, so nothing is claimed.'
        return
    yield from _setting(row, study)
    if not row.as_planned:
        yield "This ranking is not on the planned score: it was made after the look, on a sum over"
        yield "rows, and is no independent test."
    if row.verdict == "not ranked":
        yield "No mechanism can be ranked."
    elif row.verdict == "one candidate":
        yield f'Only "{row.best}" is ranked, so nothing is claimed against a rival.'
    else:
        yield from lead_sentences.leads(row, study)
    yield from lead_sentences.leaning(row, study)
    yield from _optimism(row)
    yield from _adequacy(row, study)
    yield from _failing(row)
    yield from _caveats(row, study)
    if any(own.status == "development" for own in row.forecasts):
        yield "These outcomes were scored before under another plan, so this is a development"
        yield "result and not an independent test."


def _cautions(row: Claim, study: Study) -> Iterator[str]:
    """The parts of the claim's text that qualify it, a line each."""
    if row.verdict == "no outcomes":
        return
    parts = [
        lead_sentences.without_joint(row) if row.leads else (),
        lead_sentences.exceptions(row, study),
        lead_sentences.leaning(row, study),
        _optimism(row),
        _failing(row),
        _caveats(row, study),
    ]
    yield from filter(None, (" ".join(" ".join(part).splitlines()) for part in parts))


def _optimism(row: Claim) -> Iterator[str]:
    if row.optimism > 0:
        yield f"The best of {len(row.leads) + 1} candidates looks better than it is, here by up to"
        yield f"{figure(row.optimism)} in {METRICS[row.metric]} on average; confirm it on a"
        yield "holdout that played no part in the choice."


def _setting(row: Claim, study: Study) -> Iterator[str]:
    about = study.challenges[row.holdout]
    what, known = about["challenge"].replace("_", " "), about["n_units_in_calibration"]
    if known and about["challenge"] == "new_individuals":
        what = "forecasts for individuals"
    if span := about["range"]:
        what += f" ({about['along']} {span['held_out']}; calibration {span['calibration']})"
    yield f'The holdout "{row.holdout}" tests {what} on {count(row.n_units, "unit")}'
    yield f"in {count(row.n_contexts, 'context')}."
    yield from conditioning(about)
    if known:
        some = f"Of its {about['n_units']} units, {known} {'is' if known == 1 else 'are'}"
        yield "Every unit is" if known == about["n_units"] else some
        yield "partly known, having other outcomes in calibration."


def _too_many_failures(row: Claim) -> dict[str, Failures]:
    return {f.mechanism: f.failures for f in row.forecasts if f.failures and f.failures.too_many}


def _adequacy(row: Claim, study: Study) -> Iterator[str]:
    own = next((f.residuals for f in row.forecasts if f.mechanism == row.best), None)
    if own and own.misses:
        yield f'Even the best, "{row.best}",' if row.leads else f'The forecast of "{row.best}"'
        yield "misses the data."
        faults = [f for f in own.findings if f.found and f.check != "failed_draws"]
        # The omnibus checks say least about what is wrong, so they come last.
        faults.sort(key=lambda f: np.inf if f.check in OMNIBUS else f.p_adjusted)
        yield from (words for fault in faults[:2] for words in _finding(fault, study))
    elif own and own.uncertainty == "too wide":
        yield f'The intervals of "{row.best}" are too wide.'
    elif own and own.p_value < LEVEL and row.best not in _too_many_failures(row):
        yield f'The errors of "{row.best}" are large for its forecast (p = {own.p_value:.2g}),'
        yield "though not beyond chance given the number of checks."


def _failing(row: Claim) -> Iterator[str]:
    failing = _too_many_failures(row)
    yield from (f'In the forecast of "{n}", {failed_draws(each)}.' for n, each in failing.items())
    if failing:
        yield "Failed draws count as density zero in the log score and are left out of every other"
        yield "figure, so such a forecast meets no criterion and its uncertainty cannot be judged."


def _caveats(row: Claim, study: Study) -> Iterator[str]:
    planned = next((own.mechanism for own in row.forecasts if own.planned_rank == 1), "")
    if not row.as_planned or planned != row.best:  # outside forecasts have changed the ranking
        decides = ", and it alone decides the criteria" if study.criteria else ""
        first = f'"{planned}" is first of those fitted here{decides}'
        yield f"On the planned score, {first if planned else 'no mechanism fitted here is ranked'}."
    for own in row.forecasts:
        if own.unranked:
            yield f'"{own.mechanism}" is not ranked: it {_unranked(own.unranked, study)}.'
    for own in row.forecasts:
        if reason := own.noise_reason.rstrip("."):
            yield f'"{own.mechanism}" has its own noise model, for this reason: {reason}.'
    if outside := [f'"{own.mechanism}"' for own in row.forecasts if not own.fitted_here]:
        yield f"Not fitted here, so not known to be blind to the outcomes: {joined(outside)}."
    if any(own.scored_by == "rows" for own in row.forecasts):
        yield "A mean and SD give no joint density, so every log score here is a sum over rows,"
        yield "blind to their dependence."
    if study.primary == "sum_z2":
        yield "A vaguer forecast has a smaller sum of z², so read the log score too."


type _Writer = Callable[[Any, Study], Iterator[str]]

_TEXTS: dict[type[TableRow], _Writer] = {Claim: _claim, Finding: _finding}
_CAUTIONS: dict[type[TableRow], _Writer] = {Claim: _cautions}
_NOTES: dict[type[TableRow], _Writer] = {
    Summary: _summary,
    ObservableErrors: _observable,
    ErrorInterval: _interval,
    Comparison: _comparison,
    CalibrationFit: _calibration_fit,
}


def worded[R: TableRow](kind: type[R], rows: Sequence[R], study: Study) -> pd.DataFrame:
    """The rows as a table, ending in a ``text`` or a ``note`` if their kind has one."""
    table = frame(kind, rows)
    columns = ("text", " ", _TEXTS), ("cautions", "\n", _CAUTIONS), ("note", "; ", _NOTES)
    for column, separator, writers in columns:
        if kind in writers:
            table[column] = pd.Series([separator.join(writers[kind](row, study)) for row in rows])
    return table
