"""The laws of an arm's mean and spread, against SciPy and against simulated individuals."""

import numpy as np
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

import heldout as ho
from heldout.noise import Laplace, Noise
from heldout.noise.laplace import _log_bessel_k
from heldout.noise.means import _by_size
from heldout.noise.serial import Courses
from heldout.scoring.observed import Observed

FAMILIES = {  # the noise, its arguments, and an SD as it would be reported
    "combined": (ho.Normal(0.4, 0.2), {"sigma": 0.4, "proportional": 0.2, "n": 6}, 0.7),
    "t": (ho.StudentT(0.4, 3), {"sigma": 0.4, "nu": 3.0, "n": 6}, 0.7),
    "laplace": (Laplace(0.4), {"sigma": 0.4, "n": 6}, 0.7),
    "geometric": (ho.LogNormal(0.4), {"sigma": 0.4, "n": 6}, 1.7),
    "log-laplace": (Laplace(0.4, log=True), {"sigma": 0.4, "n": 6}, 1.7),
    "arithmetic": (ho.LogNormal(0.4), {"sigma": 0.4, "n_arithmetic": 6}, 0.7),
}


def law_of(noise, arguments, draws=1, rows=1):
    given = {name: np.full((1, 1), float(value)) for name, value in arguments.items()}
    return noise.law(np.full((draws, rows), 2.0), **given)


@pytest.mark.parametrize(
    ("name", "variance"),
    [("combined", None), ("t", stats.invgamma(1.5, scale=1.5)), ("laplace", stats.expon(scale=2))],
)
def test_a_mean_and_spread_have_the_density_of_normals_with_one_variance(name, variance):
    noise, arguments, sd = FAMILIES[name]
    scale, y = np.hypot(0.4, 2 * arguments.get("proportional", 0)), 2.3

    def density(v):  # of the mean, and of the log of the sample variance
        u = 5 * sd**2 / (v * scale**2)
        return stats.norm.pdf(y, 2, scale * np.sqrt(v / 6)) * stats.chi2.pdf(u, 5) * u

    exact = density(1)
    if variance:
        exact = integrate.quad(lambda v: density(v) * variance.pdf(v), 0, np.inf)[0]
    law, observed = law_of(noise, arguments), Observed.of([y], spread=sd)
    found = law.log_likelihood(observed) + law.log_spreads(observed)
    assert found.item() == pytest.approx(np.log(exact), abs=1e-6)


@pytest.mark.parametrize("name", FAMILIES)
def test_tensors_agree_with_arrays(name):
    noise, arguments, sd = FAMILIES[name]
    law, observed = law_of(noise, arguments), Observed.of([2.3], spread=sd)
    f, given = pt.constant([2.0], dtype="float64"), arguments.items()
    tensors = {key: pt.constant(value, dtype="float64") for key, value in given}
    for found, expected in (
        (noise.log_term(0, observed.y, f, **tensors), law.log_density(observed.y)),
        (noise.log_term(1, observed.y, f, **tensors), law.log_below(observed.y)),
        (
            noise.log_spreads(f, observed, np.array([6.0]), None, **tensors),
            law.log_spreads(observed),
        ),
    ):
        assert found.eval(mode="FAST_COMPILE").item() == pytest.approx(expected.item(), abs=1e-9)


@pytest.mark.parametrize("name", FAMILIES)
def test_drawn_spreads_follow_the_density(name):
    """The slope of a log density in its scale averages 0 over its own draws, and no others."""
    noise, arguments, _ = FAMILIES[name]
    rng, count = np.random.default_rng(0), 20_000
    law = law_of(noise, arguments, rows=count)
    y = law.sample(rng)
    observed = Observed.of(y[0], spread=law.sample_spreads(y, rng)[0])
    up, down = (
        law_of(noise, arguments | {"sigma": 0.4 * np.exp(step)}, rows=count).log_spreads(observed)
        for step in (1e-4, -1e-4)
    )
    slope = (up - down) / 2e-4
    assert abs(slope.mean()) < 4 * slope.std() / np.sqrt(count)
    if name != "combined":  # there sigma is only part of the scale
        given = {key: pt.constant(value, dtype="float64") for key, value in arguments.items()}
        found = noise.spread_information(pt.ones(1), np.array([6.0]), **given)
        information = found.log_scale_information.eval(mode="FAST_COMPILE").item()
        assert information == pytest.approx(slope.var(), rel=0.12)


@given(st.integers(0, 200), st.floats(0.05, 300))
def test_the_bessel_function_matches_scipy(twice, x):
    if np.isfinite(exact := np.log(special.kve(twice / 2, x)) - x):
        found = _log_bessel_k(np.array(twice / 2), np.array(x * x))
        assert found == pytest.approx(exact, abs=1e-4)


@pytest.mark.parametrize(("sigma", "n"), [(0.3, 2), (0.3, 50), (0.6, 3), (0.6, 12), (1.0, 6)])
def test_arithmetic_summaries_of_simulated_individuals_are_covered(sigma, n):
    rng, count = np.random.default_rng(1), 10_000
    values = rng.lognormal(np.log(2), sigma, (count, n))
    law = law_of(ho.LogNormal(1), {"sigma": sigma, "n_arithmetic": n}, draws=count)
    y = law.sample(rng)
    pairs = [(y, values.mean(axis=1))]
    pairs.append((law.sample_spreads(y, rng) / y, stats.variation(values, axis=1, ddof=1)))
    for drawn, real in pairs:
        low, high = np.quantile(drawn, [0.025, 0.975])
        assert np.mean((low < real) & (real < high)) == pytest.approx(0.95, abs=0.025)
        assert np.median(drawn) == pytest.approx(np.median(real), rel=0.07)


def test_one_individual_has_the_declared_law():
    y = np.array([2.6])
    found = law_of(ho.LogNormal(1), {"sigma": 0.8, "n_arithmetic": 1}).log_density(y)
    assert found.item() == pytest.approx(stats.lognorm.logpdf(2.6, 0.8, scale=2))


def test_repeated_spreads_of_the_same_individuals_are_not_counted_as_new():
    rng, count, n, time = np.random.default_rng(2), 1500, 20, np.arange(5.0)
    correlation = 0.9 * np.exp(-np.abs(time - time[:, None]) / 20) + 0.1 * np.eye(5)
    values = rng.multivariate_normal(np.zeros(5), correlation, (count, n))
    real = values.std(axis=1, ddof=1)
    courses = Courses(np.repeat(np.arange(count), 5), np.tile(time, count))
    arguments = {"correlation_time": 20, "independent_share": 0.1, "n": n}
    arguments = {name: np.full((1, 1), float(value)) for name, value in arguments.items()}
    sigma = np.exp([[-0.01], [0], [0.01]])
    law = ho.Normal(1, correlation_time=1).correlated_law(
        np.zeros((3, 5 * count)), courses, np.empty(0), sigma=sigma, **arguments
    )
    observed = Observed.of(values.mean(axis=1).ravel(), spread=real.ravel())
    down, middle, up = law.log_spreads(observed).reshape(3, count, 5).sum(axis=2)
    # A likelihood is honest if its curvature is the variance of its slope. Independent rows: 0.27.
    slope, curvature = (up - down) / 0.02, (2 * middle - up - down).mean() / 1e-4
    assert curvature / slope.var() == pytest.approx(1, abs=0.15)
    assert abs(slope.mean() / curvature) < 0.02
    drawn = law.sample_spreads(law.sample(rng), rng)[1].reshape(count, 5)
    assert np.corrcoef(drawn.T) == pytest.approx(np.corrcoef(real.T), abs=0.06)


@pytest.mark.parametrize(("sigma", "least"), [(0.4, 0.9), (1.5, 0.9), (7, 0.5)])
def test_repeated_spreads_have_a_density_however_wide_the_noise(sigma, least):
    """An unbounded one would be a false mode. SDs of logs end at 8, which cuts the widest short."""
    log_variances = np.linspace(-10, np.log(60), 300)
    cvs = _by_size(np.full(300, 6), np.exp(log_variances / 2), to_cv=True)
    pairs = np.stack(np.meshgrid(cvs, cvs), axis=-1).ravel()
    courses = Courses(np.arange(len(pairs)) // 2, np.arange(len(pairs)) % 2.0)
    arguments = {"sigma": sigma, "correlation_time": 20, "n_arithmetic": 6}
    arguments = {name: np.full((1, 1), float(value)) for name, value in arguments.items()}
    law = ho.LogNormal(1, correlation_time=1).correlated_law(
        np.ones((1, len(pairs))), courses, np.empty(0), **arguments
    )
    each = law.log_spreads(Observed.of(np.ones(len(pairs)), spread=pairs)).reshape(-1, 2)
    assert least < np.exp(each.sum(axis=1)).sum() * np.diff(log_variances)[0] ** 2 < 1.1


@pytest.mark.parametrize("arithmetic", [False, True])
def test_a_noise_of_means_is_stored_and_described(arithmetic):
    one = ho.LogNormal(0.3, correlation_time=2)
    mean = Noise.from_data(one.of_mean("size", arithmetic).to_data())
    assert ("arithmetic" if arithmetic else "geometric") + " mean of 'size'" in repr(mean)
    assert mean.correlated
    assert mean.of_mean(None).to_data() == one.to_data()
