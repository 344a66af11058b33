import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy.optimize import approx_fprime

import heldout as ho
from heldout.engines.convergence import diagnose
from heldout.model.bound import BoundMechanism
from heldout.model.density import LogPosterior

KEYS = [("a",), ("u", "mouse 7")]
HOLDOUT = ho.Holdout("far", where="x > 0.8", challenge="dose_extrapolation")


def problems(position, diverging=0):
    flags = np.arange(4000).reshape(4, 1000) < diverging
    return diagnose(position, flags, KEYS).problems


def test_the_convergence_test_names_parameters():
    position = np.random.default_rng(0).standard_normal((4, 1000, 2))
    assert problems(position, diverging=4) == []
    assert "5 divergences in 4000" in problems(position, diverging=5)[0]
    position[0, :, 1] += 0.6
    assert problems(position)[0].startswith("R-hat above 1.01 for u[mouse 7]")
    position[:, :, 1] = np.repeat(np.random.default_rng(1).standard_normal((4, 50)), 20, axis=1)
    assert any(p.startswith("bulk ESS below 400 for u[mouse 7]") for p in problems(position))


@pytest.mark.slow
def test_the_compiled_density_is_the_batched_one_for_every_family_and_side():
    """The two are written apart, in PyTensor and in SciPy, so each checks the other."""
    prior = pm.HalfNormal.dist
    noise = {
        "n": ho.Normal(prior(1), proportional=prior(1)),
        "l": ho.LogNormal(prior(1)),
        "t": ho.StudentT(prior(1), nu=pm.Gamma.dist(4, 1)),
        "c": ho.NegativeBinomial(prior(5)),
        "b": ho.Bernoulli(),
    }
    rows = [
        (kind, x, y if kind != "b" else y % 2, side if kind != "b" else 0)
        for kind in noise
        for x, y, side in [(0.1, 1, 0), (0.3, 2, 1), (0.5, 3, -1), (0.6, 2, 0), (0.9, 1, 0)]
    ]
    table = pd.DataFrame(rows, columns=["kind", "x", "y", "side"]).rename_axis("id").reset_index()
    study = ho.Study(table, "y", "id", noise, HOLDOUT, observable="kind", censoring="side")
    mechanism = ho.Mechanism(lambda d: pm.math.sigmoid(pm.Normal("a") * d.x.to_numpy()))
    density = LogPosterior(BoundMechanism("m", mechanism, study))
    x = np.random.default_rng(0).normal(0, 0.5, (5, 7))
    values, gradients = density.with_gradient(x)
    assert values == pytest.approx(density(x))
    for point, gradient in zip(x, gradients, strict=True):
        expected = approx_fprime(point, lambda at: density(at[None])[0], 1e-6)
        assert gradient == pytest.approx(expected, rel=1e-3, abs=1e-3)


def test_an_unconverged_fit_is_an_error_that_keeps_its_draws(monkeypatch):
    x = np.linspace(0.1, 1, 10)
    table = pd.DataFrame({"id": range(10), "x": x, "y": 4 * x + 0.01 * np.sin(40 * x)})
    study = ho.Study(table, "y", "id", ho.Normal(0.02), HOLDOUT)
    monkeypatch.setattr("heldout.engines.convergence.MIN_ESS", 10**6)
    rivals = {"line": lambda d: pm.Normal("slope", 0, 2) * d.x.to_numpy()}
    with pytest.raises(ho.ConvergenceError, match=r"in 2 attempts: bulk ESS.* for slope") as caught:
        ho.fit(study, rivals, seed=1, store=None, attempts=2)
    assert caught.value.fit.posterior("line")["slope"].values == pytest.approx(4, abs=0.1)
    assert "\nline: bulk ESS below 1000000 for slope" in repr(caught.value.fit)

    rivals["fixed"] = lambda d: 3.9 * d.x.to_numpy()
    result = ho.assess(study, rivals, seed=1, store=None, attempts=1, allow_unconverged=True)
    summary = result.summary.set_index("mechanism")
    assert not summary.converged["line"]
    assert pd.isna(summary["rank"]["line"])


SEEDED_FIT = """
import numpy as np, pandas as pd, pymc as pm, heldout as ho
table = pd.DataFrame({"id": np.arange(90) // 6, "day": np.arange(90) % 6})
table["y"] = np.random.default_rng(0).lognormal(0.1 * table.day, 0.3)
study = ho.Study(table, "y", "id", ho.LogNormal(pm.HalfNormal.dist(1)), ho.Holdout.random("new"))
def growth(design):
    own = pm.HalfNormal("spread", 0.3) * pm.Normal("u", dims="id")[design.id.cat.codes.to_numpy()]
    return pm.math.exp(own + pm.Normal("rate", 0, 0.2) * design.day.to_numpy())
print(repr(ho.fit(study, {"m": growth}, seed=1, store=None).posterior("m").rate.sum().item()))
"""


@pytest.mark.slow
def test_a_seed_gives_the_same_draws_from_fresh_and_cached_code(tmp_path):
    env = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={tmp_path / 'compiled'}"}
    cold, warm = (
        subprocess.check_output([sys.executable, "-c", SEEDED_FIT], env=env) for _ in "ab"
    )
    assert float(cold) == float(warm)


@pytest.mark.slow
def test_a_long_table_is_compiled_unless_it_has_effects(monkeypatch):
    monkeypatch.setattr("heldout.model.density._WORTH_COMPILING", 10)
    y = np.random.default_rng(0).normal(size=20)
    study = ho.Study(pd.DataFrame({"id": range(20), "y": y}), "y", "id", ho.Normal(1), None)

    def density(mechanism):
        return LogPosterior(BoundMechanism("m", ho.Mechanism(mechanism), study))

    level = density(lambda _: pm.Normal("level"))
    assert level.recorded.prior is None
    assert level.with_gradient(np.array([[0.5]]))[1].item() == pytest.approx((y - 0.5).sum() - 0.5)
    assert density(lambda d: pm.Normal("own", dims="id")[d.id.cat.codes]).recorded.prior is not None
