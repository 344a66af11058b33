"""`assess` against a hand-written PyMC script for the same model, cold and warm.

Run as ``python tests/benchmarks/overhead.py`` on a quiet machine. Each timing is a whole process,
imports included. Cold runs start from empty compilation caches.
"""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import pandas as pd


def table():
    """Simulated tumour growth: 24 calibration animals and 8 at a higher dose."""
    rng = np.random.default_rng(0)
    animal, day = np.repeat(np.arange(32), 7), np.tile(np.arange(0.0, 21, 3), 32)
    dose = np.array([0.0, 3, 10, 20])[animal // 8]
    log_volume = 5.5 + rng.normal(0, 0.3, 32)[animal] + (0.1 - 0.004 * dose) * day
    volume = np.exp(log_volume + rng.normal(0, 0.2, len(day)))
    return pd.DataFrame({"animal": animal, "day": day, "dose": dose, "volume": volume})


def log_volume(pm, design, name="size"):
    """Called again with another name, it adds new animals to the same model."""
    model = pm.modelcontext(None)
    if "mean" not in model.named_vars:
        pm.Normal("mean", 5.5, 1), pm.HalfNormal("spread", 0.5)
        pm.Normal("growth", 0.1, 0.1), pm.Normal("kill", 0, 0.05)
    dims = "animal" if name == "size" else "new"
    size = pm.Normal(name, model["mean"], model["spread"], dims=dims)
    rate = model["growth"] - model["kill"] * design["dose"].to_numpy()
    return size[pd.factorize(design["animal"], sort=True)[0]] + rate * design["day"].to_numpy()


def by_hand():
    import arviz as az
    import pymc as pm

    data = table()
    fitted, held = data[data.dose <= 10], data[data.dose > 10]
    with pm.Model(coords={"animal": fitted.animal.unique(), "new": held.animal.unique()}):
        sigma = pm.HalfNormal("sigma", 0.5)
        pm.LogNormal("y", log_volume(pm, fitted), sigma, observed=fitted.volume)
        trace = pm.sample(chains=4, random_seed=1, nuts_sampler="nutpie", progressbar=False)
        az.rhat(trace), az.ess(trace)
        pm.LogNormal("y_new", log_volume(pm, held, "size_new"), sigma, observed=held.volume)
        new = pm.sample_posterior_predictive(
            trace, var_names=["size_new", "y_new"], random_seed=1, progressbar=False
        )
        trace["posterior"]["size_new"] = new["posterior_predictive"]["size_new"]
        pm.compute_log_likelihood(trace, progressbar=False)


def with_heldout():
    import pymc as pm

    import heldout as ho

    holdout = ho.Holdout("high", where="dose > 10", challenge="dose_extrapolation")
    study = ho.Study(table(), "volume", "animal", ho.LogNormal(pm.HalfNormal.dist(0.5)), holdout)
    ho.assess(study, {"linear": lambda d: pm.math.exp(log_volume(pm, d))}, seed=1, store=None)


def seconds(which, cache):
    folders = {"PYTENSOR_FLAGS": f"base_compiledir={cache}", "NUMBA_CACHE_DIR": cache}
    began = time.perf_counter()
    command = [sys.executable, __file__, which]
    subprocess.run(command, env=os.environ | folders, check=True, capture_output=True)
    return time.perf_counter() - began


if __name__ == "__main__":
    if sys.argv[1:]:
        {"hand": by_hand, "heldout": with_heldout}[sys.argv[1]]()
        sys.exit()
    found = {}
    for which in ("hand", "heldout"):
        with tempfile.TemporaryDirectory() as cache:
            cold, *warm = (seconds(which, cache) for _ in range(3))
        found[which] = {"cold s": cold, "warm s": min(warm)}
    print(pd.DataFrame(found).assign(ratio=lambda t: t.heldout / t.hand).round(2))
