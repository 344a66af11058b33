"""The default engine, on posteriors whose answers are known."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import heldout as ho
from heldout import plots
from heldout.cores import using_cores
from heldout.engines import chains, checkpoint, workplace
from heldout.engines.blame import advice
from heldout.engines.metric import Metric
from heldout.engines.target import Target
from heldout.noise import Supplied
from heldout.stages import sample_all
from heldout.stages.tasks import shown
from heldout.tape.program import Program
from heldout.tape.traced import Tape


def study_of(y, noise, **columns):
    """The last row is held out."""
    table = pd.DataFrame({"id": range(len(y)), "y": y, **columns})
    return ho.Study(table, "y", "id", noise, ho.Holdout.of_units("last", [len(y) - 1]))


def fitted(study, mechanism, **options):
    return ho.fit(study, {"m": mechanism}, **{"store": None} | options)


def assert_follows(draws, cdf):
    """Within four standard errors at each of five quantiles, for an ESS of 400."""
    levels = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
    error = np.sqrt(levels * (1 - levels) / 400)
    assert (np.abs(cdf(np.quantile(draws, levels)) - levels) < 4 * error).all()


def on_grid(grid, log_density):
    return lambda x: np.interp(x, grid, special.softmax(log_density).cumsum())


def test_a_funnel_written_the_obvious_way():
    y, sd = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
    study = study_of([*y, 0], ho.Normal("sd"), sd=[*sd, 10], school=[*range(8), 0])

    def centred(design):
        effects = pm.Normal("effect", 0, pm.HalfCauchy("tau", 5), shape=8)
        return effects[design["school"].to_numpy()]

    grid = np.linspace(-9, 5, 3000)
    marginal = stats.norm.logpdf(y, 0, np.hypot(sd, np.exp(grid)[:, None])).sum(axis=1)
    exact = on_grid(grid, marginal + stats.halfcauchy.logpdf(np.exp(grid), scale=5) + grid)
    assert_follows(np.log(fitted(study, centred).posterior("m")["tau"].values), exact)


def test_a_narrow_ridge_that_bends():
    def total(_):
        return pm.LogNormal("renal", 0, 1.5) + pm.LogNormal("hepatic", 0, 1.5)

    draws = fitted(study_of([1.0, 1.0], ho.LogNormal(0.02)), total).posterior("m")
    grid = np.linspace(-12, 12, 3000)  # the log of their ratio, on the ridge where they sum to 1
    prior = sum(stats.norm.logpdf(special.log_expit(side * grid), 0, 1.5) for side in (1, -1))
    assert_follows(np.log(draws["renal"] / draws["hepatic"]).values, on_grid(grid, prior))


def test_bounds_are_kept_whether_the_posterior_is_flat_or_piled_against_one():
    def bounded(design):
        free, piled = pm.Uniform("free", -2, 5), pm.Uniform("piled", -3, 1)
        return piled + pm.TruncatedNormal("both", 0, 2, lower=-1, upper=9) * design["x"] + 0 * free

    study = study_of([2.0, 0.0], ho.Normal(0.5), x=[0.0, 1.0])
    draws = fitted(study, lambda design: bounded({"x": design["x"].to_numpy()})).posterior("m")
    assert_follows(draws["free"].values, stats.uniform(-2, 7).cdf)
    assert_follows(draws["piled"].values, stats.truncnorm(-10, -2, 2, 0.5).cdf)
    assert_follows(draws["both"].values, stats.truncnorm(-0.5, 4.5, 0, 2).cdf)


def test_a_prior_with_one_bound_is_sampled():
    def bounded(design):
        below = pm.Truncated("below", pm.Laplace.dist(0, 1), upper=0)
        return pm.TruncatedNormal("above", 0, 2, lower=1) * design["x"].to_numpy() + 0 * below

    draws = fitted(study_of([0.0], ho.Normal(0.5), x=[0.0]), bounded).posterior("m")
    assert_follows(draws["above"].values, stats.truncnorm(0.5, np.inf, 0, 2).cdf)
    assert_follows(-draws["below"].values, stats.expon.cdf)


def line(design):
    return pm.Normal("a") + pm.Normal("b") * design["x"].to_numpy()


LINE = study_of([0.9, 2.1, 2.8, 4.0], ho.Normal(0.3), x=[1.0, 2, 3, 4])


def test_a_killed_fit_resumes_to_the_same_draws(monkeypatch):
    whole, run, calls = fitted(LINE, line).posterior("m"), chains._run, []

    def counted(*given):
        calls.append(None)
        if len(calls) == 18:
            raise KeyboardInterrupt
        return run(*given)

    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN", 0)
    monkeypatch.setattr(chains, "_run", counted)
    with pytest.raises(KeyboardInterrupt):
        fitted(LINE, line, store=".heldout")
    assert not list(Path(".heldout").glob("fits/*"))
    last = max(Path(".heldout").glob("checkpoints/*/*"))
    last.write_bytes(last.read_bytes()[:-40])
    assert fitted(LINE, line, store=".heldout").posterior("m").identical(whole)
    # Seven segments of four chains, of which three were kept whole.
    assert len(calls) - 18 == 4 * (7 - 3)
    assert not list(Path(".heldout").glob("checkpoints/*"))


def test_a_long_fit_logs_its_stages(monkeypatch, capsys):
    fitted(LINE, line)
    capsys.readouterr()
    monkeypatch.setattr(workplace, "QUIET_SECONDS", 0)
    fitted(LINE, line, progress=False)
    assert not capsys.readouterr().err
    fitted(LINE, line)
    lines = capsys.readouterr().err.splitlines()
    assert all(text.startswith('Fitting "m": ') for text in lines)
    stages = {text.split(": ")[1].split(",")[0] for text in lines}
    assert stages == {"searching for modes", "warming up", "sampling"}


def test_long_scoring_is_logged_where_no_bar_can_be_drawn(monkeypatch, capsys):
    def logged(progress):
        assert list(shown((i for i in range(2)), 2, "m: scores", progress)) == [0, 1]
        return capsys.readouterr().err.splitlines()

    assert not logged(None)
    monkeypatch.setattr(workplace, "QUIET_SECONDS", 0)
    assert not logged(False)
    assert logged(None) == ["m: scores, 1 of 2 done.", "m: scores, 2 of 2 done."]


def test_the_time_left_ignores_a_slow_start_and_is_never_zero(monkeypatch, capsys):
    clock = iter([0, 100, 120, 140, 160])
    monkeypatch.setattr(workplace, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    place = workplace.Workplace("m", progress=None)
    place.stage("sampling", 40)
    for _ in range(4):
        place.advanced(10)
    ends = [text.split(" so far")[1] for text in capsys.readouterr().err.splitlines()]
    assert ends == [".", ", about 40 s left.", ", about 20 s left.", "."]


def test_a_quick_fit_is_marked_and_can_be_plotted_but_not_scored():
    fit = fitted(LINE, line, quick=True, store=".heldout")
    assert not fit.diagnostics["converged"][0]
    assert "quick=True" in repr(fit)
    exact = fitted(LINE, line).posterior("m")["b"]
    assert abs(fit.posterior("m")["b"].mean() - exact.mean()) < 0.3 * exact.std()
    forecast = fit.predict()
    plots.forecasts(forecast)
    for use in (
        forecast.score,
        lambda: forecast.save("forecast.nc"),
        lambda: ho.assess(LINE, {"m": line}, quick=True),
        lambda: ho.cross_validate(LINE, {"m": line}, quick=True),
    ):
        with pytest.raises(ho.DataError, match="without quick="):
            use()
    assert not list(Path().iterdir())


def decay():
    model = ho.ODEModel.from_antimony("A' = -k*A/(1 + A); A = 5; k = 1")
    table = pd.DataFrame({"id": np.repeat(range(6), 3), "time": [1.0, 3, 6] * 6})
    table["start"] = 4 + table["id"] / 5
    exact = model.simulate(table, "A", covariates={"A": "start"})["A"]
    table["y"] = exact * np.random.default_rng(0).lognormal(0, 0.1, 18)
    study = ho.Study(table, "y", "id", ho.LogNormal(0.1), ho.Holdout.of_units("last", [5]))
    return study, lambda d: model.predict(
        d, "A", {"k": pm.LogNormal("k")}, covariates={"A": "start"}
    )


def test_threads_and_workers_share_one_fit_and_change_no_draw(monkeypatch):
    study, mechanism = decay()
    with using_cores(1):
        alone = fitted(study, mechanism, draws=300)
    assert alone.posteriors["m"].diagnostics.rtol > 1e-6
    for name in ("_WORTH_A_THREAD", "_WORTH_SENDING"):
        monkeypatch.setattr(sample_all, name, 0)
    monkeypatch.setattr(chains, "_WORTH_SHARING", 0)
    with using_cores(8):
        assert fitted(study, mechanism, draws=300).posterior("m").identical(alone.posterior("m"))
    with (
        ThreadPoolExecutor(8) as pool,
        mock.patch.object(pool, "submit", wraps=pool.submit) as sent,
    ):
        shared = fitted(study, mechanism, draws=300, executor=pool)
    assert shared.posterior("m").identical(alone.posterior("m"))
    assert sent.call_count > 24


def test_a_density_that_ends_abruptly_is_blamed_on_its_parameter():
    def rooted(design):
        return pm.Normal("a") + pt.sqrt(pm.Normal("b")) * design["x"].to_numpy() / 100

    with pytest.raises(ho.ConvergenceError, match=r"divergences.*low values of b: keep its prior"):
        fitted(LINE, rooted, attempts=1)


def test_advice_names_the_slow_combination_or_the_chain_that_stays_apart():
    rng, keys, none = np.random.default_rng(0), [("a",), ("b",), ("c",)], np.zeros((4, 500), bool)
    position = rng.normal(size=(4, 500, 3))
    position[..., 1] += 5 * np.sin(np.arange(500) / 40)
    assert advice(position, none, keys).startswith("b moves slowest")
    position[..., 2] -= 0.7 * position[..., 1]
    assert advice(position, none, keys).startswith("b trades off against c")
    position[0, :, 0] += 9
    assert advice(position, none, keys).startswith("the chains stay at different values of a")


def test_an_empty_parameter_changes_nothing(tmp_path):
    """As the coefficients of a rival with no covariates are."""
    study = study_of([0.2, -0.4, 0.9, 5.0], ho.Normal(0.5))

    def no_covariates(design):
        slopes = pm.Normal("slopes", shape=0)
        own = pm.Normal("own", pm.Normal("mu"), 0.5, dims="id")[design["id"].cat.codes.to_numpy()]
        return own + np.zeros((len(design), 0)) @ slopes

    result = ho.assess(study, {"m": no_covariates}, store=tmp_path / "store")
    exact = stats.norm(0.7 * 2 / 7, np.sqrt(1 / 7 + 0.5)).logpdf(5)
    assert result.units.log_score.item() == pytest.approx(exact, abs=0.2)
    result.report(tmp_path / "report.html")


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_priors_so_vague_that_their_draws_underflow():
    y = np.array([0.2, -0.4, 0.9, 0.1, -1.2, 0.6, 6.0])
    study = study_of(y, ho.Normal(Supplied("sd")))

    def vague(design):
        pm.Deterministic("sd", pm.Gamma("tau", 0.001, 0.001) ** -0.5 * np.ones(len(design)))
        return pt.zeros(len(design))

    result = ho.assess(study, {"m": vague}, store=None)
    shape, rate = 3.001, 0.001 + (y[:-1] ** 2).sum() / 2
    exact = stats.t(2 * shape, scale=np.sqrt(rate / shape)).logpdf(6)
    assert result.units.log_score.item() == pytest.approx(exact, abs=0.2)


def test_a_jump_is_made_even_if_the_orbit_before_it_was_refused():
    """Skipping it would leave too many draws where orbits are often refused."""

    class Mirrored(Target):
        def jump(self, u, rng):
            return u * [1, -1]

    x = Tape(2).inputs
    target = Mirrored(Program(-0.5 * x.dot(x)), 1)
    walk = chains.Chains.round(
        target, np.zeros(2), Metric.diagonal(np.ones(2)), 0, workplace.Workplace(), 0.8
    )
    walk.region, walk.last[:, 0] = (lambda u: u[0] > 0), 1
    walk.extend(50)
    refused, second = walk.statistics["refused"][:, 1:] > 0, walk.position[..., 1]
    assert refused.any()
    assert (walk.position[..., 0] > 0).all()
    assert np.array_equal(second[:, 1:][refused], -second[:, :-1][refused])
