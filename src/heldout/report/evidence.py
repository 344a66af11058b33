"""The forecasts against the held-out outcomes."""

from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd

from heldout import views
from heldout.checks.accuracy import is_binary
from heldout.display import METRICS
from heldout.report import answers, headline
from heldout.report.blocks import (
    Block,
    Bullets,
    Facts,
    Heading,
    Picture,
    Text,
    table,
    unfolded,
    with_interval,
)
from heldout.report.headline import MOST_FIGURES
from heldout.stages import Assessment

_PRIORS_SHOWN = 3


def drawn(names: Iterable[str], kind: str, function: str) -> tuple[list[str], list[Block]]:
    """The names that get figures, and a note on the rest."""
    names = list(names)
    if len(names) <= MOST_FIGURES:
        return names, []
    words = (
        f"Figures are shown for the first {MOST_FIGURES} of {len(names)} {kind}s. "
        f"heldout.plots.{function} draws any other."
    )
    return names[:MOST_FIGURES], [Text(words, "note")]


def by_holdout(result: Assessment, make: Callable[[Assessment, str], list[Block]]) -> list[Block]:
    scored = views.scored_holdouts(result)
    found: list[Block] = []
    for position, holdout in enumerate(scored):
        own = make(result, holdout)
        if position >= MOST_FIGURES:
            own = [block for block in unfolded(own) if not isinstance(block, Picture)]
        found += [Heading(f"Holdout: {holdout}"), *own] if own and len(scored) > 1 else own
    return found + drawn(scored, "holdout", "*")[1] if found else []


def _shown(result: Assessment, *columns: str) -> list[str]:
    """The leading columns of a table by mechanism and observable."""
    return ["mechanism", *(["observable"] if result.study.observable else []), *columns]


def _partial(result: Assessment, holdout: str) -> list[Block]:
    """A warning for each mechanism whose figures leave out many failed draws."""
    return [
        Text(f"“{name}” on {holdout}: {words}. What follows rests on the others.", "warning")
        for name, words in views.failing(result, holdout).items()
    ]


def forecasts(result: Assessment) -> list[Block]:
    names, note = drawn(result.study.noise, "observable", "forecasts")
    found: list[Block] = []
    for name in names:
        words = f"Forecasts of {name}, a row for each mechanism."
        if not found:
            words += " Shaded panels were fitted, so agreement there is no test."
            words += (
                " Outcomes of 0 and 1 are spread a little to show their number."
                if is_binary(result.study, name)
                else " A band pools the units in its panel, and includes measurement noise."
            )
        found.append(Picture("forecasts", words, {"observable": name}))
    partial = [block for name in views.scored_holdouts(result) for block in _partial(result, name)]
    if (n_rivals := len(views.best_first(result))) > views.MOST_DRAWN:
        words = (
            f"This report's figures show the best {views.MOST_DRAWN} of {n_rivals} mechanisms. Its "
            "tables have them all, and so do the figures of heldout.plots."
        )
        note.append(Text(words, "note"))
    return partial + found + note


def given(result: Assessment, holdout: str) -> list[Block]:
    if holdout not in result.study.given:
        return []
    study, rows = result.study, result.given
    names, note = drawn(
        np.unique(study.observables[study.held_out[holdout] & study.measurement]).tolist(),
        "observable",
        "forecasts",
    )
    words = "Each unit's forecast of {}. Dashes mark the median and 95% band without given rows."
    which = {"holdout": holdout, "by": study.unit}
    pictures = [Picture("forecasts", words.format(n), which | {"observable": n}) for n in names]
    return [*headline.given_rows(result, rows[rows["holdout"] == holdout]), *pictures, *note]


def _with_intervals(result: Assessment, holdout: str) -> pd.DataFrame:
    """The errors by observable, with "value (lower to upper)" where there is an interval."""
    rows = views.rows_for(result, "observables", holdout).set_index(["mechanism", "observable"])
    rows = rows.assign(log_score_per_row=None).astype(object)
    for own in views.rows_for(result, "intervals", holdout).to_dict("records"):
        at, metric = (own["mechanism"], own["observable"]), own["metric"]
        if at in rows.index:
            rows.loc[at, metric] = with_interval(metric, own["value"], own["lower"], own["upper"])
    return rows.reset_index()


def errors(result: Assessment, holdout: str) -> list[Block]:
    study, rows = result.study, _with_intervals(result, holdout)
    binary = np.array([is_binary(study, name) for name in rows["observable"]])
    intervals = "In brackets: 95% intervals from resampling units, or groups where those are new."
    found = _partial(result, holdout) + table(
        rows[~binary],
        _shown(result, "measured_in", "rmse", "afe", "aafe", "within_twofold", "crps", "note"),
        f"Errors are never pooled across observables. {intervals}",
    )
    if study.challenges[holdout]["challenge"] == "new_individuals":
        columns = _shown(result, "measured_in", "mse", "log_score_per_row")
        found += table(rows[~binary], columns, headings={"mse": "MSE (that unit squared)"})
    found += table(
        rows[binary],
        _shown(result, "log_score_per_row", "brier", "auc", "accuracy"),
        f"{intervals} Accuracy calls a probability of {study.threshold:g} or more positive. "
        + " ".join(
            f"The prevalence of {name} is {share:.1%}."
            for name, share in rows[binary].groupby("observable")["prevalence"].first().items()
        ),
    )
    names, note = drawn(rows["observable"].unique(), "observable", "observed_predicted")
    binned = set(views.rows_for(result, "reliability", holdout)["observable"])
    for name in names:
        which = {"holdout": holdout, "observable": name}
        if not is_binary(study, name):
            words = (
                f"Observed against predicted {name}. Points above the line were under-predicted."
            )
            found.append(Picture("observed_predicted", words, which))
        elif name in binned:
            words = (
                f"Reliability of the probabilities of {name}. Rows are binned by forecast; bars "
                "are 95% intervals from resampling units."
            )
            found.append(Picture("reliability", words, which))
    return found + note


def residuals(result: Assessment, holdout: str) -> list[Block]:
    tested = views.rows_for(result, "findings", holdout)
    rows = views.rows_for(result, "summary", holdout)
    lines = []
    for name in rows["mechanism"]:
        own = tested[tested["mechanism"] == name]
        texts = list(own[own["found"]].sort_values("p_adjusted", kind="stable")["text"])
        if len(texts) > 6:
            texts[6:] = [f"The table “findings” has {len(texts) - 6} more."]
        none = f"None of {len(own)} checks found a fault." if len(own) else "It was not checked."
        lines.append((name, " ".join(texts) or none))
    words = (
        "Signed residuals. Above 0, the outcome was higher than forecast. An honest forecast "
        "leaves 95% of them in the grey band, with no trend."
    )
    return [
        Facts(lines),
        Picture("residuals", words, {"holdout": holdout}),
        *table(
            rows,
            ["mechanism", "n_rows", "sum_z2", "mean_z2", "p_value", "mahalanobis_p", "note"],
            "Findings and p-values are judged against joint replicates of each forecast. Together, "
            "a mechanism's findings have a 5% chance of a false alarm.",
        ),
    ]


def _pairs(result: Assessment, name: str, holdout: str) -> pd.DataFrame:
    """A comparison table's rows against the first mechanism in the ranking."""
    first = views.standings(result, holdout)["mechanism"].iloc[0]
    rows = views.rows_for(result, name, holdout)
    rows = rows[rows["rival"] == first]
    kinds = np.where(rows["metric"] == "squared_error", "rmse", "difference")
    gaps = rows[["difference", "cautious_lower", "cautious_upper"]].values
    ahead = rows["units_better"].astype(str) + " of " + rows["n_units"].astype(str)
    return rows.assign(
        difference=[with_interval(kind, *gap) for kind, gap in zip(kinds, gaps, strict=True)],
        units_better=ahead.where(rows["difference"].notna()),
    )


def _leaning(result: Assessment, holdout: str) -> list[Block]:
    """The joint scores of contexts, and what the scores owe to single rows and to priors."""
    contexts, rows, priors = (
        whole[whole["holdout"] == holdout]
        for whole in (result.contexts, result.influential_rows, result.prior_sensitivity)
    )
    found: list[Block] = []
    if contexts["context"].nunique() > 1 and contexts["n_units"].max() > 1:
        found += table(
            views.by_context(contexts, "mechanism").rename(
                columns={"log_score": "joint_log_score"}
            ),
            ["mechanism", "context", "n_units", "joint_log_score", "mcse", "note"],
            "Each context's outcomes, scored together.",
        )
    found += table(
        rows.assign(row=rows["row"].astype(str)),
        ["row", "unit", "mechanism", "log_score", "note"],
        "Measurements that outweigh the rest, each scored given its unit's other rows.",
    )
    steepest = priors.iloc[np.argsort(-priors["slope"].abs().to_numpy(float), kind="stable")]
    return found + table(
        steepest.dropna(subset="slope").groupby("mechanism").head(_PRIORS_SHOWN),
        ["mechanism", "parameter", "slope", "mcse"],
        f"The priors that each log score leans on most, up to {_PRIORS_SHOWN} for a mechanism.",
    )


def differences(result: Assessment, holdout: str) -> list[Block]:
    standings = views.standings(result, holdout)
    if len(standings) < 2:
        return [
            Text("There is one mechanism, and so no comparison.", "note"),
            *_leaning(result, holdout),
        ]
    first, pairs = standings["mechanism"].iloc[0], _pairs(result, "comparison", holdout)
    words = (
        f"Each unit's log score, minus its score under “{first}”. A lead that one or two units "
        "carry is weaker than one that all share."
    )
    if len(standings) > 2:
        words += " Each panel has its own scale."
    found: list[Block] = []
    if standings["difference"].notna().any():
        behind = "How far each mechanism's forecast fell behind the first."
        found.append(Picture("ranking", behind, {"holdout": holdout}))
    found.append(Picture("unit_differences", words, {"holdout": holdout}))
    found += table(
        pairs.assign(metric=pairs["metric"].map(METRICS)),
        ["metric", *_shown(result, "difference", "joint_difference", "units_better", "note")],
        f"Each mechanism minus “{first}”, with the cautious interval. A negative difference in log "
        f"score favours “{first}”, as does a positive one in the other scores.",
    )
    contexts = _pairs(result, "comparison_by_context", holdout)
    contexts = contexts[contexts["metric"] == result.study.primary]
    if 1 < contexts["context"].nunique() < standings["n_units"].iloc[0]:
        found += table(
            views.by_context(contexts, "mechanism"),
            ["mechanism", "context", "difference", "units_better"],
            f"The difference in {METRICS[result.study.primary]} from “{first}”, in each context.",
        )
    found += _leaning(result, holdout)
    weights = standings.dropna(subset="stacking_weight")
    if len(weights) > 1:
        shares = (f"“{n}” {w:.2f}" for n, w in weights[["mechanism", "stacking_weight"]].values)
        words = f"{', '.join(shares)}. They blend forecasts, and are not model probabilities."
        found.append(Text(words, label="Stacking weights:"))
    power = result.power
    power = power[power["holdout"] == holdout]
    closest = power.sort_values("expected_gap", kind="stable").drop_duplicates("truth").sort_index()
    words = "How well this holdout could tell the rivals apart, from the forecasts."
    caption = " ".join([words, *power["note"].unique()])
    return found + table(
        closest, ["truth", "rival", "expected_gap", "chance", "chance_first"], caption
    )


def uncertainty(result: Assessment, holdout: str) -> list[Block]:
    rows = views.rows_for(result, "coverage", holdout)
    binary = [is_binary(result.study, name) for name in rows["observable"]]
    rows = rows.assign(width=rows["width"].mask(binary))
    wide = rows.pivot(
        index=["mechanism", "observable"], columns="level", values=["coverage", "width"]
    )
    wide = wide.reindex(pd.MultiIndex.from_frame(rows[["mechanism", "observable"]]).unique())
    wide.columns = [f"{figure}_{level:g}" for figure, level in wide.columns]
    words = (
        "Are the intervals honest? A curve that leaves the envelope is flatter than the diagonal "
        "if they are too narrow, steeper if too wide, and to one side if the forecast is biased. "
        "The envelope allows for the dependence between rows."
    )
    which = {"holdout": holdout}
    found: list[Block] = [*_partial(result, holdout), Picture("pit_ecdf", words, which)]
    if rows["observable"].nunique() <= 12:
        found.append(Picture("coverage", "Coverage of the predictive intervals.", which))
    found += table(wide.reset_index(), _shown(result, *wide.columns))
    if len(views.rows_for(result, "variance", holdout)) <= 36:
        words = (
            "Where each forecast's uncertainty comes from. More units shrink only the last part."
        )
        found.append(Picture("variance", words, which))
    return found


def calibration_fit(result: Assessment) -> list[Block]:
    if result.tables["calibration_fit"].empty:
        return [Text("Calibration is empty, so there is no fit to describe.", "note")]
    words = (
        "Mechanisms can fit the calibration data alike and still forecast differently. The "
        "calibration figures here describe fit. They are not validation."
    )
    columns = ["mechanism", "n_rows", "elpd_loo", "se", "p_loo", "max_pareto_k", "note"]
    fits = table(result.tables["calibration_fit"], columns)
    streaks = Bullets(result.forecast.fit.streaks)
    return [Text(words), *fits, streaks, *by_holdout(result, _fit_beside_forecast)]


def _fit_beside_forecast(result: Assessment, holdout: str) -> list[Block]:
    rows = views.rows_for(result, "observables", holdout).dropna(subset="calibration_rmse")
    found: list[Block] = []
    if len(result.tables["calibration_fit"]) > 1:
        words = "Fit beside forecast. Bars are 95% intervals over units."
        found.append(Picture("calibration_fit", words, {"holdout": holdout}))
    columns = _shown(result, "measured_in", "calibration_rmse", "rmse")
    return found + table(rows, columns, headings={"rmse": "Held-out RMSE"})


def criteria(result: Assessment) -> list[Block]:
    rows = result.tables["criteria"]
    if rows.empty:
        return []
    several = ["holdout"] if rows["holdout"].nunique() > 1 else []
    verdict = list[Block](answers.criteria_verdict(result))
    return verdict + table(
        rows.sort_values("decides", ascending=False, kind="stable"),
        [*several, *_shown(result, "criterion", "value", "result", "decides")],
        "The criteria were frozen with the plan. The first in each planned ranking decides.",
        most=200,
    )
