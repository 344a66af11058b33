"""The search for a second mode, on densities whose modes are known."""

from types import SimpleNamespace

import numpy as np
import pytest

from heldout.scoring.integrals.probes import has_other_mode
from heldout.scoring.integrals.proposals import Proposal
from heldout.scoring.integrals.tilted import Evidence, Points

WIDTH = 0.1


def ridge(z):
    return -0.5 * z[:, 0] ** 2 - 0.5 * ((z[:, 1] - z[:, 0] ** 2) / WIDTH) ** 2


def ridge_and_peak(z):
    return np.logaddexp(ridge(z), -0.5 * ((z - [0, -14]) ** 2).sum(axis=1))


@pytest.mark.parametrize(("density", "modes"), [(ridge, 1), (ridge_and_peak, 2)])
def test_a_curved_ridge_is_one_mode_although_its_mean_lies_off_it(density, modes):
    def at(z):
        return Points(z, density(z), np.zeros(len(z)), z[:, :0], z[:, :0])

    for seed in range(20):
        rng = np.random.default_rng(seed)
        along, across = rng.normal(size=(2, 2000))
        draws = np.column_stack([along, along**2 + WIDTH * across])
        exchangeable = np.arange(2)
        target = SimpleNamespace(
            unit=SimpleNamespace(rng=rng, source=exchangeable, draws=draws),
            calibration=SimpleNamespace(wide_starts=rng.normal(0, 8, (200, 2))),
            exchangeable=exchangeable,
            start=draws,
            at=at,
        )
        found = Evidence(0, 0, at(draws), Proposal.from_draws(draws), None)
        assert has_other_mode(target, found) == (modes == 2)
