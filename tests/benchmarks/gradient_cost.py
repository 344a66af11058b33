"""What a gradient costs on published problems and simulated trials, on one core.

    python tests/benchmarks/gradient_cost.py [PROBLEM ...]

Chen runs only if named. A problem's gradient is that of its log-likelihood, off the optimum, at
rtol 1e-6. Its error is relative, in the 2-norm, against rtol 1e-9. With an older release on the
path it gives that release's times.
"""

import os
import sys
import time
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "HELDOUT_CORES": "1"}
sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from support.ode_models import POPULATION_TIMES, SATURABLE, TMDD, TWO_COMPARTMENTS

import heldout as ho
from heldout import petab

DATA = Path(os.environ.get("HELDOUT_DATA", Path(__file__).parents[3] / "shared" / "data"))
PROBLEMS = ["Bachmann", "Boehm", "Brannmark", "Fiedler", "Fujita", "Isensee", "Raia", "Sneyd"]
PROBLEMS += ["Zheng"]
NEUTROPHILS = """
ktr := 4 / MTT; proliferating' = ktr * proliferating * (feedback * (1 - slope * central / V) - 1)
t1' = ktr * (proliferating - t1); t2' = ktr * (t1 - t2); t3' = ktr * (t2 - t3)
circulating' = ktr * (t3 - circulating); feedback := (baseline / circulating)^gam
proliferating = baseline; t1 = baseline; t2 = baseline; t3 = baseline; circulating = baseline
baseline = 5; MTT = 125; gam = 0.17; slope = 0.1
"""
TRIALS = {
    "saturable": (SATURABLE, "central / V", "depot"),
    "TMDD": (TMDD, "L", "L"),
    "Friberg": (TWO_COMPARTMENTS + NEUTROPHILS, "circulating", "depot"),
}


def least_ms(call):
    """The least time over 0.3 s of calls, and over two unless one takes 10 s."""
    times = []
    while sum(times) < 0.3 or (len(times) < 2 and times[0] < 10):
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return 1e3 * min(times)


def moved(values):
    return values * np.exp(0.05 * np.random.default_rng(1).normal(size=len(values)))


def weighted_gradient(solver, x, weights_of):
    if not hasattr(solver, "pull_back"):  # an older release, whose slopes are nearly all the work
        return solver.solve(x, gradient=True)
    solution = solver.solve_for(solver.strategy, x)
    return solver.pull_back(solver.strategy, x, solution.record, weights_of(solution.values))


def likelihood_of(name):
    """A function of rtol that gives the solver, the point, and a function for the gradient."""
    path = next((DATA / "petab-benchmarks").glob(f"{name}*/*.yaml"))

    def at(rtol):
        problem = petab.load(path, rtol=rtol, atol=rtol * 1e-3)
        likelihood, point = problem._likelihood, moved(problem.parameters.query("estimate").nominal)
        x = point[likelihood.names].to_numpy()
        return likelihood.solver, x, lambda: likelihood.value_and_gradient(x)[1]

    return at


def biomodels_537():
    """The sum over 25 times of the logarithm of the states' total, by each constant but zeros."""
    model = ho.ODEModel.from_sbml(DATA / "biomodels/BIOMD0000000537.xml")
    values = pd.Series(model.parameters).loc[lambda v: v != 0].sort_index()
    table, output = pd.DataFrame({"time": np.linspace(1, 2016, 25)}), " + ".join(model.states)

    def at(rtol):
        tensors = {name: pt.dscalar() for name in values.index}
        solver = model.predict(table, output, tensors, rtol=rtol).owner.op.problem
        x = moved(values.to_numpy())
        return solver, x, lambda: weighted_gradient(solver, x, np.reciprocal)

    return at


def trial(name):
    """The sum of the samples of 12 simulated subjects, for four draws of their own parameters."""
    text, output, cmt = TRIALS[name]
    model = ho.ODEModel.from_antimony(text)
    table = ho.regimen(POPULATION_TIMES, 100, cmt, every=24, doses=14, ids=range(12))
    values = np.repeat(pd.Series(model.parameters).sort_index().to_numpy(), 12)
    x = moved(np.tile(values, 4)).reshape(4, -1)

    def at(rtol):
        tensors = {parameter: pt.dvector() for parameter in model.parameters}
        solver = model.predict(table, output, tensors, rtol=rtol).owner.op.problem
        return solver, x, lambda: weighted_gradient(solver, x, np.ones_like)

    return at


def measure(name):
    at = (
        biomodels_537() if name == "537" else trial(name) if name in TRIALS else likelihood_of(name)
    )
    solver, x, gradient = at(1e-6)
    current = hasattr(solver, "pull_back")
    # All compiling is done on a batch that fails at once.
    failing = np.full((1000 if current else 1, x.shape[-1]), np.nan)
    solver.solve(failing, gradient=not current)
    row = {"inputs": x.shape[-1], "value ms": least_ms(lambda: solver.solve(x))}
    if current:
        found, exact = gradient() * x, at(1e-9)[2]() * x
        row["error"] = np.linalg.norm(found - exact) / np.linalg.norm(exact)
        row["adjoint"] = solver.uses_adjoint
    row["gradient ms"] = least_ms(gradient)
    return row | {"solves": row["gradient ms"] / row["value ms"]}


if __name__ == "__main__":
    for name in sys.argv[1:] or [*PROBLEMS, "537", *TRIALS]:
        try:
            found = [f"{key} {value:.3g}" for key, value in measure(name).items()]
        except ho.DataError as error:  # an older release may not read the model
            found = [f"refused: {error}"]
        print(name, *found, sep=", ", flush=True)
