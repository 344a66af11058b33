from unittest import mock

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from support.studies import HIGH, study, table

import heldout as ho
from heldout.model import density as densities
from heldout.model.bound import BoundMechanism
from heldout.model.density import LogPosterior
from heldout.model.density_check import require_same_density


def sloped(design):
    return pm.Normal("slope") * design["dose"].to_numpy() + design["day"].to_numpy()


def density_of(mechanism, own):
    return LogPosterior(BoundMechanism("m", ho.Mechanism(mechanism, reason="a test"), own))


def around(centre, spread=0.05):
    return np.random.default_rng(0).normal(centre, spread, (4, 20, 1))


def mistaken():
    """A compiled likelihood that is out by 2%."""
    right = densities.log_likelihood
    return mock.patch.object(densities, "log_likelihood", lambda graph: 1.02 * right(graph))


def test_a_fit_whose_two_densities_differ_is_an_error_and_is_not_stored(tmp_path):
    with mistaken(), pytest.raises(ho.DataError, match=r'"m".*one log density.*16 of 16 draws'):
        ho.assess(study(), {"m": sloped}, allow_unconverged=True, draws=100, attempts=1)
    assert not list(tmp_path.glob(".heldout/fits/*"))
    assert ho.history().empty


@pytest.mark.slow
def test_a_formula_that_overflows_where_the_posterior_lies_gives_no_fit():
    def softplus(design):
        rate = pt.log(1 + pt.exp(1420 * pm.Normal("slope"))) / 1420  # infinite above 0.5
        return rate * design["dose"].to_numpy() + design["day"].to_numpy()

    with pytest.raises((ho.ConvergenceError, ho.DataError), match=r"slope|overflows"):
        ho.fit(study(), {"m": softplus}, seed=1, store=None)


@pytest.mark.slow
@pytest.mark.parametrize("returned", [False, True])
def test_far_tails_censoring_and_impossible_points_are_innocent(returned):
    frame = table().assign(side=np.tile([0, 1, 0, -1], 8))

    def bounded(design):
        slope = pm.Normal("slope")
        pm.Potential("floor", pt.switch(slope > -50, 0.0, -np.inf))
        mean = slope * design["dose"].to_numpy("float32")
        return pm.StudentT.dist(nu=4, mu=mean, sigma=0.5) if returned else mean

    density = density_of(bounded, study(frame, censoring="side"))
    assert density(np.array([[-60.0]])) == -np.inf
    for centre in (0.5, 40, 1e4, -60):
        require_same_density(density, around(centre))


@pytest.mark.slow
def test_a_solver_s_error_is_innocent_and_hides_no_real_difference():
    pytest.importorskip("antimony")
    text = "A' = -k * A / (1 + A / 20); A = 50; k = 1"
    model = ho.ODEModel.from_antimony(text)
    frame = pd.DataFrame({"id": np.repeat([1, 2], 4), "time": [1, 3, 6, 12] * 2})
    frame["dose"] = frame["id"] ** 3
    frame["y"] = 1.5 * model.simulate(frame[["id", "time"]], ["A"])["A"]
    own = ho.Study(frame, "y", "id", ho.LogNormal(0.002), HIGH, allow_duplicates=True)

    def saturable(design):
        return model.predict(design[["id", "time"]], "A", {"k": pm.LogNormal("k")}, rtol=1e-3)

    density, position = density_of(saturable, own), around(0.0)
    x = position.reshape(-1, 1)
    assert np.median(np.abs(density.with_gradient(x)[0] - density(x))) > 0.2
    require_same_density(density, position)
    with mistaken(), pytest.raises(ho.DataError, match="one log density"):
        require_same_density(density_of(saturable, own), position)
