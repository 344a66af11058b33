"""Typical values, spreads, correlations and shrinkage, against closed forms."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from support.fits import exact_fit

import heldout as ho
from heldout.scoring.statistics.variability import unpacked
from heldout.stages import estimates

N, DRAWS, OMEGA, SIGMA = 40, 1000, 0.4, 0.3
RNG = np.random.default_rng(0)
WEIGHT = RNG.lognormal(0, 0.5, N + 2)
ETA = RNG.normal(0, np.hypot(OMEGA, SIGMA), N + 2)
KEPT = OMEGA**2 / (OMEGA**2 + SIGMA**2)
EFFECTS = RNG.normal(KEPT * ETA[:N], np.sqrt(KEPT) * SIGMA, (DRAWS, N))
"""The exact posterior of normal effects that are each measured once."""
STUDY = ho.Study(
    pd.DataFrame({"id": range(N + 2), "weight": WEIGHT, "y": 5 * WEIGHT * np.exp(ETA)}),
    "y",
    "id",
    ho.LogNormal(SIGMA),
    ho.Holdout("new", f"id >= {N}", "new_individuals"),
)


def constant(value):
    return np.full((DRAWS, *np.shape(value)), value)


def fitted(mechanism, **draws):
    return exact_fit(STUDY, {"m": mechanism}, {"m": draws})


def figures(fit):
    table = estimates.effects_table({"m": fit.mechanisms["m"]["effects"]})
    return table.set_index(["parameter", "figure"])["median"]


def shared():
    return pm.Normal("mu", 0, 3), pm.HalfNormal("omega", 1)


def centred(design):
    own = pm.LogNormal("CL", *shared(), dims="id")
    return own[design["id"].cat.codes.to_numpy()] * design["weight"].to_numpy()


def standardised(design):
    mu, omega = shared()
    z = pm.Normal("z", dims="id")[design["id"].cat.codes.to_numpy()]
    return pm.math.exp(mu + omega * z) * design["weight"].to_numpy()


def named(design):
    mu, omega = shared()
    size = design.groupby("id", observed=True)["weight"].first().to_numpy()
    own = pm.math.exp(mu + omega * pm.Normal("z", dims="id")) * size
    return pm.Deterministic("CL", own, dims="id")[design["id"].cat.codes.to_numpy()]


@pytest.mark.parametrize(
    ("mechanism", "name", "typical"),
    [
        (centred, "CL", 5),
        (standardised, "exp(z × omega)", np.nan),
        (named, "CL", 5 * np.exp(np.log(WEIGHT[:N]).mean())),
    ],
)
def test_every_parameterisation_gives_the_closed_forms(mechanism, name, typical):
    draws = {"mu": constant(np.log(5)), "omega_log__": constant(np.log(OMEGA))}
    found = figures(fitted(mechanism, **draws, z=EFFECTS / OMEGA, CL_log__=np.log(5) + EFFECTS))
    assert set(found.index.unique("parameter")) == {name}
    assert found[name, "typical"] == pytest.approx(typical, rel=0.005, nan_ok=True)
    assert found[name, "CV"] == pytest.approx(np.sqrt(np.expm1(OMEGA**2)), rel=0.007)
    shrinkage = 1 - KEPT * ETA[:N].std(ddof=1) / OMEGA
    assert found[name, "shrinkage"] == pytest.approx(shrinkage, abs=0.015)


def test_an_additive_effect_has_an_sd_and_a_cauchy_one_has_none():
    def mechanism(design):
        at, spread = design["id"].cat.codes.to_numpy(), pm.HalfNormal("spread", 5)
        level = pm.Normal("level", pm.Normal("mu", 100, 10), spread, dims="id")
        return level[at] + abs(pm.Cauchy("odd", 0, spread, dims="id")[at])

    draws = {"mu": constant(100.0), "spread_log__": constant(np.log(3))}
    found = figures(fitted(mechanism, **draws, level=100 + EFFECTS, odd=EFFECTS))
    assert found["level", "typical"] == pytest.approx(100, abs=0.03)
    assert found["level", "SD"] == pytest.approx(3, rel=0.007)
    assert np.isnan(found["odd", "SD"])
    assert "correlation" not in found.index.unique("figure")


@pytest.fixture(scope="module")
def correlated():
    def mechanism(design):
        pm.modelcontext(None).add_coord("effect", ["CL", "V"])
        chol = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.HalfNormal.dist(0.5))[0]
        eta = pm.math.exp(pm.Normal("z", dims=("id", "effect")) @ chol.T)
        at = design["id"].cat.codes.to_numpy()
        return 5 * eta[at, 0] * eta[at, 1]

    # SDs of 0.3 and 0.5, with a correlation of 0.6. PyMC keeps the diagonal's logs.
    packed = constant([np.log(0.3), 0.3, np.log(0.4)]) + RNG.normal(0, 1e-4, (DRAWS, 3))
    z = np.stack([EFFECTS / OMEGA, RNG.normal(size=EFFECTS.shape)], axis=-1)
    return fitted(mechanism, **{"chol_cholesky-cov-packed__": packed, "z": z}).predict().score()


def test_correlations_replace_the_cholesky_entries(correlated):
    table = correlated.estimates.set_index("parameter")
    expected = {"chol_sd[0]": 0.3, "chol_sd[1]": 0.5, "chol_correlation[0, 1]": 0.6}
    assert table["median"].to_dict() == pytest.approx(expected, abs=1e-3)
    assert set(correlated.parameters["parameter"]) == set(expected)
    # Under LKJ(2), (r + 1) / 2 is Beta(2, 2).
    assert table.loc["chol_correlation[0, 1]", "prior_upper"] == pytest.approx(0.811, abs=0.05)
    found = correlated.effects.query("figure in ('CV', 'correlation')")["median"]
    assert list(found) == pytest.approx([0.3069, 0.6, 0.5329], abs=0.006)


def test_the_report_and_a_loaded_result_have_them(correlated, no_figures):
    correlated.save("result.nc")
    loaded = ho.load("result.nc")
    pd.testing.assert_frame_equal(loaded.effects, correlated.effects)
    page = loaded.report().read_text(encoding="utf-8")
    assert "<span>CV 31%</span> <span>(" in page
    assert "chol[1]" not in page


def test_effects_are_drawn_against_the_covariate_that_a_mechanism_lacks(correlated):
    ax = ho.plots.effects(correlated).axes[0]
    (dots,) = (line.get_xydata() for line in ax.lines if line.get_marker() == "o")
    expected = np.column_stack([WEIGHT[:N], 0.3 * EFFECTS.mean(axis=0) / OMEGA])
    np.testing.assert_allclose(
        dots[np.argsort(dots[:, 0])], expected[np.argsort(WEIGHT[:N])], atol=0.01
    )
    assert ax.figure.axes[-1].get_xlabel() == "weight"
    with pytest.raises(ho.DataError, match="did you mean 'weight'"):
        ho.plots.effects(correlated, covariates=["wieght"])


def test_the_share_explained_is_the_adjusted_r_squared():
    y = pd.Series([1.0, 2, 3, 6])
    # Both leave 5 of a sum of squares of 14.
    for covariate in ([0, 0, 1, 1], list("aabb")):
        assert estimates.explained(y, pd.Series(covariate)) == pytest.approx(1 - (5 / 2) / (14 / 3))


def test_a_packed_factor_is_read_row_by_row():
    np.testing.assert_array_equal(unpacked(np.arange(1.0, 7)), [[1, 0, 0], [2, 3, 0], [4, 5, 6]])
