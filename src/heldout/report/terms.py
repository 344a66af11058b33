"""The heading, format, unit and definition of every column that a report shows."""

from typing import NamedTuple


class Column(NamedTuple):
    heading: str
    kind: str = "label"
    """label, count, share, percent, p, r, nats, precise or number: see `blocks.cell`."""
    unit: str = ""
    definition: str = ""
    """Empty for labels, plain counts and the intervals that their captions explain."""

    def means(self, definition: str) -> "Column":
        return self._replace(definition=definition)


_OWN, _NONE, _SHARE = "the observable's own", "none", "share of rows"
_REPLICATES = "the share of joint replicates of the forecast in which it is at least as large"

_LABELS = {
    "mechanism": "Mechanism",
    "rival": "Closest rival",
    "truth": "If the truth is",
    "holdout": "Holdout",
    "observable": "Observable",
    "measured_in": "Measured in",
    "context": "Context",
    "endpoint": "Endpoint",
    "reference": "Reference",
    "unit": "Unit",
    "row": "Row",
    "part": "Part",
    "left_out": "Left out",
    "first": "First",
    "metric": "Score",
    "level": "Level",
    "parameter": "Parameter",
    "prior": "Prior",
    "varies_by": "Varies by",
    "other": "With",
    "criterion": "Criterion",
    "result": "Result",
    "headline": "Result",
    "note": "Note",
    "method": "Method",
    "joint_method": "Joint method",
    "status": "Status",
    "column": "Input",
    "change": "In the holdout",
    "calibration": "Calibration",
    "held_out": "Held out",
    "look": "Look",
    "time": "Time",
    "plan": "Plan",
    "mechanisms": "Mechanisms",
}
_COUNTS = {
    "rank": "Rank",
    "folds_missed": "Folds with a miss",
    "rows": "Rows",
    "units": "Units",
    "n_units": "Units",
    "n_rows": "Rows",
    "n": "Values",
    "observations": "Outcomes used",
    "censored": "Of them censored",
    "n_measured": "Rows in RMSE",
    "n_fold": "Rows in fold errors",
    "doses": "Dose rows",
    "missing": "Outcome missing",
    "given": "Outcomes given",
    "withheld": "Outcome withheld",
    "mdv": "MDV not 0",
    "other_events": "Other events",
    "commented": "Commented out",
    "parameters": "Parameters",
    "draws": "Draws",
    "attempts": "Runs",
    "mode": "Mode",
    "starts": "Climbs that reached it",
}

COLUMNS = {key: Column(heading) for key, heading in _LABELS.items()}
COLUMNS |= {key: Column(heading, "count") for key, heading in _COUNTS.items()}
COLUMNS |= {
    "log_score": Column("Log score", "nats", "nats").means(
        "The natural logarithm of the probability density that the forecast gave to the outcomes, "
        "taken jointly over each unit's rows and summed over units. Higher is better. It rewards "
        "being close and being honestly sure. A censored row scores the probability of its side."
    ),
    "joint_log_score": Column("Joint log score", "nats", "nats").means(
        "The log score of all the outcomes taken together. It charges a forecast once for what its "
        "units share, where the sum over units charges it in every unit."
    ),
    "joint_difference": Column("Joint difference", "nats", "nats").means(
        "One mechanism's joint log score minus another's. A claim needs a lead of 3."
    ),
    "slope": Column("Slope in the prior's power", "nats", "nats").means(
        "About how much the log score would gain if this prior were squared, which halves a "
        "normal prior's variance. If it is negative, a wider prior would have forecast better."
    ),
    "log_score_per_row": Column("Log score per row", "number", "nats").means(
        "The log score divided by the number of rows."
    ),
    "difference": Column("Difference (95% interval)", "nats", "those of the score").means(
        "One mechanism's score minus another's, summed over units. Its 95% interval is the "
        "cautious one: Student's t over units, or over groups of them where those are new, "
        "widened for skew and where events are rare. It speaks for more of what it counts."
    ),
    "units_better": Column("Units ahead", "count", "units").means(
        "The units that this mechanism forecast better."
    ),
    "stacking_weight": Column("Stacking weight", "share", _NONE).means(
        "The mechanism's share in the mixture of forecasts with the best log score on these "
        "units. It is not the probability that the mechanism is true."
    ),
    "z": Column("z", "number", "forecast SDs").means(
        "(outcome − forecast mean) / forecast SD, on the log scale under log-normal noise. The SD "
        "covers noise, individuals and parameters. Positive means the outcome was higher."
    ),
    "quantile_residual": Column("Quantile residual", "number", "forecast SDs").means(
        "The PIT as a normal score. Under an honest forecast it is standard normal, whatever the "
        "noise. For a censored or discrete row it is a seeded draw from the possible range."
    ),
    "pit": Column("PIT", "number", "probability").means(
        "The probability integral transform: the forecast's chance of an outcome below the "
        "observed one. Under an honest forecast it is uniform from 0 to 1."
    ),
    "sum_z2": Column("Sum of z²", "nats", _NONE).means(
        "Squared z, summed over rows; a censored row enters as a seeded draw from beyond its "
        "limit. A vaguer forecast makes it smaller, so smaller is not always better."
    ),
    "mean_z2": Column("Mean z²", "number", _NONE).means(
        "The sum of z² per row. About 1 is expected; more means errors larger than forecast."
    ),
    "p_value": Column("p for sum of z²", "p", "probability").means(
        f"For the sum of z², {_REPLICATES}."
    ),
    "mahalanobis_p": Column("p for shape", "p", "probability").means(
        f"For the Mahalanobis distance, which allows for correlation between rows, {_REPLICATES}."
    ),
    "without": Column("Without them", "number"),
    "rmse": Column("RMSE", "number", _OWN).means(
        "The root mean square of outcome minus prediction, over measured rows. Under censoring, "
        "the prediction is that given that the row is measured."
    ),
    "squared_error": Column("Squared error", "number", f"{_OWN}, squared").means(
        "(outcome − prediction)², summed over measured rows. Lower is better."
    ),
    "mse": Column("MSE", "number", f"{_OWN}, squared").means("The square of the RMSE."),
    "afe": Column("Average fold error", "number", "ratio").means(
        "The geometric mean of the forecast's median / outcome, over positive measured outcomes. "
        "Above 1 is over-prediction."
    ),
    "aafe": Column("Absolute fold error", "number", "ratio").means(
        "exp(mean |ln(median / outcome)|): the typical factor by which a prediction is off, "
        "either way. 1 is perfect."
    ),
    "observed_endpoint": Column("Observed", "number"),
    "forecast": Column("Forecast (95% interval)", "number"),
    "fold": Column("Fold error", "number", "ratio").means(
        "The median of an endpoint's replicates, divided by its observed value."
    ),
    "within_guest": Column("Within Guest's limits", "share", "share of ratios").means(
        "Forecast ratios that are within a factor of (δ + 2 (R − 1)) / R of the observed one, "
        "where R is that ratio or its inverse, whichever is larger, and δ is 1 (Guest et al. 2011)."
    ),
    "within_guest_125": Column("Within Guest's limits, δ = 1.25", "share"),
    "within_twofold": Column("Within twofold", "share", _SHARE).means(
        "Medians from half to twice the outcome."
    ),
    "crps": Column("CRPS", "number", _OWN).means(
        "The continuous ranked probability score, averaged over rows: an absolute error that "
        "counts the whole forecast distribution. Lower is better."
    ),
    "accuracy": Column("Accuracy", "share", _SHARE).means(
        "Outcomes called rightly, when a probability at or above the threshold is called positive."
    ),
    "brier": Column("Brier score", "number", _NONE).means(
        "The mean of (outcome − probability)². Lower is better."
    ),
    "auc": Column("AUC", "number", "probability").means(
        "The chance that a positive row was given a higher probability than a negative one."
    ),
}
for level in (50, 80, 95):
    COLUMNS[f"coverage_{level}"] = Column(f"Inside {level}% band", "share", _SHARE).means(
        f"Outcomes inside their central {level}% predictive interval."
    )
    COLUMNS[f"width_{level}"] = Column(f"Width of {level}% band", "number", _OWN).means(
        f"The mean width of the {level}% intervals."
    )
COLUMNS |= {
    "uncertainty": Column("Its uncertainty", "label", _NONE).means(
        "Whether the forecast's intervals were honest, judged against its own joint replicates: "
        "too narrow, too wide, biased, no evidence of a fault, or too few units to tell. It is "
        "“cannot tell” where too many draws gave no prediction."
    ),
    "variance": Column("Share of variance", "share", "share").means(
        "The part of a row's forecast variance that is due to measurement noise, to the effects "
        "of unseen individuals, or to uncertain parameters, averaged over rows."
    ),
    "expected_gap": Column("Expected lead", "nats", "nats").means(
        "How far the true mechanism's log score would lead the rival's, on average. It is found "
        "from the forecasts alone."
    ),
    "chance": Column("Chance of the claim", "share", "probability").means(
        "The chance that the truth would be claimed to be better than every rival."
    ),
    "chance_first": Column("Chance to be first", "share", "probability").means(
        "The chance that the truth would have the highest log score."
    ),
    "elpd_loo": Column("Calibration PSIS-LOO", "nats", "nats").means(
        "The log score of each calibration row given all the others, by Pareto-smoothed importance "
        "sampling, summed. It measures fit, and is not validation."
    ),
    "se": Column("Its SE", "nats", "nats").means("The standard error of PSIS-LOO over rows."),
    "p_loo": Column("Effective parameters", "nats", _NONE).means(
        "The in-sample log score minus PSIS-LOO."
    ),
    "max_pareto_k": Column("Largest Pareto k", "number", _NONE).means(
        "Above 0.7, that row's PSIS-LOO is unreliable."
    ),
    "calibration_rmse": Column("Calibration RMSE", "number", _OWN).means(
        "RMSE on the rows that were fitted. Not validation."
    ),
    "value": Column("Value", "precise"),
    "decides": Column("Decides"),
    "median": Column("Posterior median", "number"),
    "percent": Column("Percent", "percent"),
    "r": Column("Correlation", "r"),
    "before": Column("Prior median (95%)", "number", "the parameter's own").means(
        "With the central 95% of 1,000 draws from the prior."
    ),
    "after": Column("Posterior median (95%)", "number", "the parameter's own").means(
        "With the central 95% of the posterior."
    ),
    "typical": Column("Typical value", "number", "the parameter's own").means(
        "The population's mean or, beside a CV, its geometric mean. Covariates are at the "
        "calibration individuals' values, unless the mechanism applies them afterwards."
    ),
    "spread": Column("Spread", "number", "the parameter's own, or % for a CV").means(
        "Between individuals with the same covariates. The CV is √(exp(ω²) − 1), where ω is the "
        "SD of the logarithm."
    ),
    "shrinkage": Column("Shrinkage", "share", "share").means(
        "1 − the SD of the calibration individuals' posterior mean effects / the population's SD. "
        "Near 100%, their data say nothing of who differs."
    ),
    "correlation": Column("Correlation", "r", _NONE).means(
        "Between two effects of one individual, on the log scale where the spread is a CV."
    ),
    "contraction": Column("Learnt", "share", "share").means(
        "1 − posterior variance / prior variance, on the prior's normal scores. Near 0, "
        "calibration did not narrow the parameter."
    ),
    "combination": Column("Combination"),
    "informed": Column("Informed", "share", "share"),
    "forecast_share": Column("Share of the forecast", "share", "share"),
    "n_parameters": Column("Shared parameters", "count"),
    "n_effects": Column("Effects", "count"),
    "n_informed": Column("Informed combinations", "count"),
    "n_fixable": Column("Could be fixed", "count"),
    "covered": Column("Data in the prior's 95% band", "share", _SHARE),
    "cost": Column("Cost of the fit"),
    "converged": Column("Converged", "label", _NONE).means(
        "R-hat at most 1.01, bulk and tail ESS at least 400, and at most 0.1% divergences."
    ),
    "max_rhat": Column("Largest R-hat", "precise", "ratio").means(
        "Disagreement between chains; 1 is none."
    ),
    "min_bulk_ess": Column("Least bulk ESS", "count", "draws").means(
        "The effective sample size for the posterior's centre."
    ),
    "min_tail_ess": Column("Least tail ESS", "count", "draws").means(
        "The effective sample size for the posterior's tails."
    ),
    "divergences": Column("Divergences", "count", "draws").means(
        "Draws at which the sampler's trajectory broke down."
    ),
    "mode_weight": Column("Weight", "number", "share").means("A mode's share of the posterior."),
    "weight_error": Column("Error of the weight", "number", "share").means(
        "The Monte Carlo standard error of that share."
    ),
    "below_highest": Column("Below the highest peak", "nats", "nats").means(
        "How much lower a mode's peak is, in log density. A low, wide mode can be the heaviest."
    ),
    "sampled": Column("Sampled", "label", _NONE).means("Whether the fit has draws from a mode."),
    "solver_shift": Column("Solver shift", "number", "nats").means(
        "How far a hundredfold tighter ODE tolerance moves the calibration log likelihood."
    ),
    "mcse": Column("Monte Carlo error", "number", "nats").means(
        "The standard error in a score or slope that comes from using a finite number of draws."
    ),
    "joint_mcse": Column("Error of the joint score", "number", "nats").means(
        "The same for the joint log score."
    ),
    "n_unresolved": Column("Units unresolved", "count", "units").means(
        "Units whose log score could not be estimated reliably. They have no score, and their "
        "mechanism is not ranked."
    ),
    "failed": Column("Failed draws", "share", "share of draws").means(
        "Draws with no usable prediction, as when an ODE solve fails. They count as density zero."
    ),
    "standardized_difference": Column("Standardised difference", "number", "SDs").means(
        "(held-out mean − calibration mean) / the root mean square of the two SDs."
    ),
}
