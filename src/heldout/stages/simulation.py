"""Simulate from a mechanism, refit it, score it, and test whether its coverage is nominal."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from heldout.arrays import Array
from heldout.checks import failures
from heldout.checks.findings import LEVEL
from heldout.checks.sample import Sample, assay_limits
from heldout.checks.uncertainty import LEVELS, covered
from heldout.display import plain_table
from heldout.errors import DataError
from heldout.interrupts import interruptible
from heldout.model import solver_check
from heldout.model.bound import BoundMechanism
from heldout.model.mechanism import Mechanism, as_mechanisms
from heldout.model.posterior import prior_draws
from heldout.model.predictor import Draws
from heldout.scoring.observed import Observed
from heldout.scoring.statistics import replicates
from heldout.stages.fitting import Fit, fit
from heldout.stages.scores import row_uniforms
from heldout.stages.tasks import run, shown, subseed
from heldout.study import Study

_NAME = "mechanism"
_TRIES = 100
_FEWEST_RUNS = 5
_REFERENCE = 2000


@dataclass(frozen=True, repr=False)
class SimulationCheck:
    """Coverage over simulated studies. No held-out outcome was read, and no look recorded."""

    summary: pd.DataFrame
    """One row per holdout and interval level."""
    runs: pd.DataFrame
    """One row per run and holdout."""

    @property
    def nominal(self) -> bool:
        """Whether coverage could be tested and is within chance of nominal everywhere."""
        return bool((self.summary["result"] == "nominal").all())

    def __repr__(self) -> str:
        return f"Coverage in simulated studies\n{plain_table(self.summary)}"


@interruptible()
def simulation_check(
    study: Study,
    mechanism: Any,
    runs: int = 20,
    seed: int = 0,
    *,
    truth: str = "prior",
    executor: Any = None,
    progress: bool | None = None,
    **sampling: Any,
) -> SimulationCheck:
    """Test the whole workflow on this study's design, with data that the mechanism generated.

    With the truth drawn from the prior, coverage is nominal unless the sampling or the scoring is
    at fault. ``truth="posterior"`` draws it from the fit to the real calibration data instead,
    which keeps to realistic values but need not give nominal coverage. Each run is a full fit;
    other arguments are those of `fit`. A run that does not converge is counted and kept.

    Returns:
        The coverage of the forecasts over all runs, against what chance allows.

    Examples:
        >>> check = ho.simulation_check(study, mechanisms["fast"], runs=5)
    """
    if not isinstance(study, Study) or not study.held_out:
        raise DataError("The check needs a study with a holdout.\nPass a heldout.Study first.")
    if not isinstance(runs, Integral) or runs < _FEWEST_RUNS:
        raise DataError(f"runs is {runs!r}.\nGive a whole number, at least {_FEWEST_RUNS}.")
    if truth not in ("prior", "posterior"):
        raise DataError(f'truth is {truth!r}.\nGive "prior" or "posterior".')
    own, blind = as_mechanisms({_NAME: mechanism})[_NAME], study.blinded()
    bound, known = BoundMechanism(_NAME, own, blind), None
    bound.check()
    if truth == "posterior":
        fitted = fit(blind, {_NAME: own}, seed, None, progress=progress, **sampling)
        known = fitted.frozen[_NAME].draws
    seeds = [subseed(seed, "simulation", i) for i in range(runs)]
    jobs = [(_simulated(bound, known, np.random.default_rng(s)), s) for s in seeds]
    refit = partial(fit, **(sampling | {"allow_unconverged": True, "progress": False}))
    results = run(partial(_run, blind, own, refit), jobs, executor)
    found = list(shown(results, runs, "simulated studies", progress))
    table = pd.concat(dict(enumerate(rows for rows, _ in found)), names=["run"])
    table = table.reset_index("run").reset_index(drop=True)
    return SimulationCheck(_summary(table, np.mean([shares for _, shares in found], axis=0)), table)


def _simulated(bound: BoundMechanism, known: Draws | None, rng: np.random.Generator) -> Observed:
    """Outcomes, with censoring and spreads, for the rows that have, or are to get, an outcome."""
    study, whole = bound.study, bound.whole
    wanted = bound.used & study.measurement & ~(study.calibration & np.isnan(study.y))
    for _ in range(_TRIES):
        if known is None:
            x = None if whole.graph.model.potentials else prior_draws(whole, 1, rng)
        else:
            one = known.thinned(rng.integers(len(known.values), size=1))
            x = whole.fill(*whole.known(one), rng)
        if x is None:
            raise DataError(
                "The mechanism's prior is improper or has a potential, so it cannot be drawn from."
                '\nUse truth="posterior".'
            )
        y = np.full(len(wanted), np.nan)
        accurate = bound
        if solver_check.uses_solver(bound):
            accurate = bound.tightened(solver_check.for_forecast(bound, whole, x)[0])
        with np.errstate(all="ignore"):
            law = accurate.whole.law(x)
            drawn = law.sample(rng)[0]
        y[whole.rows] = np.where(law.log_scale & (drawn <= 0), np.nan, drawn)
        if np.isfinite(y[wanted]).all():
            low, high = assay_limits(study)
            y[~wanted] = np.nan
            spread = np.full(len(y), np.nan)
            if study.table.spread_column:  # calibration keeps its gaps
                spread[whole.rows] = law.sample_spreads(drawn[None], rng)[0]
                spread[study.calibration & ~study.fitted_spreads] = np.nan
            censored = (y < low).astype(int) - (y > high)
            return Observed.of(np.clip(y, low, high), censored, spread=spread)
    raise DataError(
        f"The mechanism gave no finite outcomes in {_TRIES} draws of its parameters.\n"
        'Narrow its priors, or use truth="posterior".'
    )


def _run(
    study: Study,
    mechanism: Mechanism,
    refit: Callable[..., Fit],
    job: tuple[Observed, int],
) -> tuple[pd.DataFrame, Array]:
    """The run's rows, and the coverage of its outcomes and replicates by holdout and level."""
    study, seed = study.with_outcomes(**vars(job[0])), job[1]
    result = refit(study, {_NAME: mechanism}, seed, None).predict().score(progress=False)
    rng, u = np.random.default_rng(seed), row_uniforms(study, seed)
    columns = ["holdout", "converged", *(f"coverage_{c}" for c in LEVELS), "mean_z2", "p_value"]
    rows, shares = result.summary.query("n_rows > 0")[columns], []
    for holdout in rows["holdout"]:
        points = result.points[result.points["holdout"] == holdout]
        q = Sample(study, result.parts[_NAME, holdout], points, u, seed).q
        sets = np.append(0, rng.integers(1, q.shape[1], _REFERENCE))
        shares += [covered(q, level)[sets] for level in LEVELS]
    return rows.join(result.units.groupby("holdout")["failed"].max(), "holdout"), np.array(shares)


def _summary(runs: pd.DataFrame, shares: Array) -> pd.DataFrame:
    adjusted = replicates.adjusted_p(shares, np.ones(len(shares), bool))
    table = pd.DataFrame(
        {"holdout": holdout, "level": level, "n_runs": len(own)}
        | {"n_unconverged": int((~own["converged"]).sum()), "failed": own["failed"].mean()}
        for holdout, own in runs.groupby("holdout", sort=False)
        for level in LEVELS
    )
    lower, upper = np.quantile(shares[:, 1:], [0.025, 0.975], axis=1)
    fault = np.where(shares[:, 0] < table["level"] / 100, "too narrow", "too wide")
    unknown = np.isnan(adjusted) | (table["failed"] > failures.MOST_FAILED)
    result = np.select([unknown, adjusted <= LEVEL], [failures.CANNOT_TELL, fault], "nominal")
    return table.assign(
        coverage=shares[:, 0],
        expected_lower=lower,
        expected_upper=upper,
        p_adjusted=adjusted,
        result=result,
    )
