"""Effective draws per CPU second of a whole TMDD fit, beside CmdStan. Takes about ten minutes.

    micromamba create -p ENV -c conda-forge cmdstan
    micromamba run -p ENV .venv/bin/python tests/benchmarks/stan_tmdd.py [BUILD_FOLDER]

Both sample the same posterior at the same tolerances, with the same warm-up and draws a chain.
Stan runs one chain for each metric, with its fastest solver, and starts at the true parameters.
heldout's time is a whole call of `fit`, four chains and all its checks, with its compile cache
warm. Compilation is shown apart. ESS is the least bulk ESS of the nine parameters.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd

STAN_CHAINS, TUNE, DRAWS = 1, 600, 1000
RTOL, ATOL = 1e-6, 1e-9
TRUTH = {
    "kel": 0.1,
    "k12": 0.5,
    "k21": 0.3,
    "kon": 10,
    "koff": 0.1,
    "ksyn": 1,
    "kdeg": 0.25,
    "kint": 0.5,
}
CENTRE = np.log(list(TRUTH.values()))
DOSES = [3, 10, 30, 100]
TIMES = [0.05, 0.1, 0.25, 0.5, 1, 2, 4, 7, 10, 14, 21, 28]
SOLVERS = ["bdf", "adams", "rk45", "ckrk", "adjoint"]

ANTIMONY = """
L' = -kel*L - k12*L + k21*Lp - kon*L*R + koff*C
Lp' = k12*L - k21*Lp
R' = ksyn - kdeg*R - kon*L*R + koff*C
C' = kon*L*R - koff*C - kint*C
L = 0; Lp = 0; R = ksyn / kdeg; C = 0
"""

STAN = """
functions {
  vector rhs(real t, vector x, vector k) {
    real binding = k[4] * x[1] * x[3] - k[5] * x[4];
    real outflow = k[2] * x[1] - k[3] * x[2];
    return [-k[1] * x[1] - outflow - binding, outflow,
            k[6] - k[7] * x[3] - binding, binding - k[8] * x[4]]';
  }
}
data {
  int solver; real rtol; real atol; vector[8] centre;
  array[4] real doses; array[12] real times; array[4, 2] vector[12] log_y;
}
parameters { vector[8] log_k; real<lower=0> sigma; }
model {
  vector[8] k = exp(log_k);
  log_k ~ normal(centre, 1);
  sigma ~ normal(0, 0.5);
  for (d in 1:4) {
    vector[4] x0 = [doses[d], 0, k[6] / k[7], 0]';
    array[12] vector[4] x;
    if (solver == 0) x = ode_bdf_tol(rhs, x0, 0, times, rtol, atol, 100000, k);
    else if (solver == 1) x = ode_adams_tol(rhs, x0, 0, times, rtol, atol, 100000, k);
    else if (solver == 2) x = ode_rk45_tol(rhs, x0, 0, times, rtol, atol, 100000, k);
    else if (solver == 3) x = ode_ckrk_tol(rhs, x0, 0, times, rtol, atol, 100000, k);
    else x = ode_adjoint_tol_ctl(rhs, x0, 0, times, rtol, rep_vector(atol, 4), rtol,
                                 rep_vector(atol, 4), rtol, atol, 100000, 150, 1, 2, 2, k);
    log_y[d, 1] ~ normal(log(to_vector(x[:, 1])), sigma);
    log_y[d, 2] ~ normal(log(to_vector(x[:, 3]) + to_vector(x[:, 4])), sigma);
  }
}
"""


def cpu_seconds():
    return sum(os.times()[:4])


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, capture_output=True, text=True).stdout


def compile_stan(folder):
    source, record = folder / "tmdd.stan", folder / "compile_seconds"
    if not (record.exists() and source.read_text() == STAN):
        source.write_text(STAN)
        start = cpu_seconds()
        flags = "STAN_CPP_OPTIMS=true", "STAN_NO_RANGE_CHECKS=true", "STANCFLAGS=--O1"
        run("make", *flags, str(folder / "tmdd"), cwd=os.environ["CMDSTAN"])
        record.write_text(str(cpu_seconds() - start))
    return float(record.read_text())


def simulated_table(model):
    """Doses, and simulated measurements. The last unit is only there to be held out."""
    rows = []
    for unit, dose in enumerate([*DOSES, 1]):
        rows.append({"id": unit, "time": 0.0, "evid": 1, "amt": dose, "cmt": "L"})
        rows += [
            {"id": unit, "time": t, "evid": 0, "what": w} for t in TIMES for w in ("L", "R + C")
        ]
    table = pd.DataFrame(rows)
    exact = model.simulate(table, ["L", "R + C"], TRUTH, rtol=1e-10, atol=1e-12)
    noise = np.exp(0.1 * np.random.default_rng(1).normal(size=len(table)))
    return table.assign(
        y=(exact["L"].where(table.what == "L", exact["R + C"]) * noise).where(table.evid == 0)
    )


def least_ess(draws):
    import arviz as az

    return min(float(az.ess(draws[..., i])) for i in range(draws.shape[-1]))


def stan_fits(folder, table):
    measured = table.query("evid == 0 and id < 4").y.to_numpy()
    log_y = np.log(measured).reshape(4, 12, 2).transpose(0, 2, 1).tolist()
    data = {"rtol": RTOL, "atol": ATOL, "centre": [*CENTRE], "doses": DOSES, "times": TIMES}
    (folder / "init.json").write_text(json.dumps({"log_k": [*CENTRE], "sigma": 0.1}))

    def sample(solver, seed, *options):
        (folder / "data.json").write_text(json.dumps(data | {"log_y": log_y, "solver": solver}))
        files = "data", "file=data.json", "init=init.json", "output", "file=draws.csv"
        return run("./tmdd", "sample", *options, *files, "random", f"seed={seed}", cwd=folder)

    def gradient_seconds(solver):
        text = sample(solver, 1, "num_warmup=0", "num_samples=1", "adapt", "engaged=0")
        return float(re.search(r"Gradient evaluation took (\S+)", text)[1])

    costs = [min(gradient_seconds(i) for _ in range(5)) for i in range(len(SOLVERS))]
    print(
        "Stan's ms a gradient:", {s: round(1e3 * c, 1) for s, c in zip(SOLVERS, costs, strict=True)}
    )
    solver = int(np.argmin(costs))
    for metric in ("dense_e", "diag_e"):
        start, chains = cpu_seconds(), []
        for seed in range(1, STAN_CHAINS + 1):
            lengths = f"num_warmup={TUNE}", f"num_samples={DRAWS}"
            sample(solver, seed, *lengths, "algorithm=hmc", f"metric={metric}")
            chains.append(pd.read_csv(folder / "draws.csv", comment="#").iloc[:, -9:].to_numpy())
        yield f"CmdStan {SOLVERS[solver]} {metric}", cpu_seconds() - start, np.array(chains)


def our_fit(model, table):
    import pymc as pm

    import heldout as ho

    def tmdd(design):
        k = pm.math.exp(pm.Normal("log_k", CENTRE, 1))
        parameters = {name: k[i] for i, name in enumerate(TRUTH)}
        outputs = {"L": "L", "R + C": "R + C"}
        return model.predict(design, outputs, parameters, rtol=RTOL, atol=ATOL)

    study = ho.Study(
        table,
        outcome="y",
        unit="id",
        observable="what",
        noise=ho.LogNormal(pm.HalfNormal.dist(0.5)),
        holdout=ho.Holdout("other", "id == 4", "new_individuals"),
    )

    def fit(draws, tune):
        start = cpu_seconds()
        options = {"draws": draws, "tune": tune, "attempts": 1, "allow_unconverged": True}
        result = ho.fit(study, {"tmdd": tmdd}, seed=1, store=None, **options)
        return cpu_seconds() - start, result.posterior("tmdd")

    first, _ = fit(100, 50)
    seconds, draws = fit(DRAWS, TUNE)
    return first, seconds, np.dstack([draws["log_k"], draws["sigma"]])


def main(folder):
    from heldout import ODEModel

    model = ODEModel.from_antimony(ANTIMONY)
    table = simulated_table(model)
    first, seconds, draws = our_fit(model, table)
    print(
        f"CPU s to compile: Stan {compile_stan(folder):.0f}; heldout with a short fit {first:.0f}"
    )
    ours, centre, spread = least_ess(draws) / seconds, draws.mean((0, 1)), draws.std((0, 1))
    print(f"{'':24}{'CPU s':>8}{'ESS':>8}{'ESS/s':>9}{'ratio':>8}{'means differ, SD':>18}")
    for name, cost, sampled in chain([("heldout", seconds, draws)], stan_fits(folder, table)):
        ess, gap = least_ess(sampled), np.max(np.abs(sampled.mean((0, 1)) - centre) / spread)
        figures = f"{cost:8.1f}{ess:8.0f}{ess / cost:9.2f}{ours * cost / ess:8.1f}{gap:18.2f}"
        print(f"{name:24}{figures}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else tempfile.mkdtemp()).resolve())
