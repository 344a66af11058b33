"""Time and peak memory of forecasting and scoring 10,000 and 100,000 held-out rows.

    python tests/benchmarks/scale.py [rows] [effects]

The data are simulated, and the fit has 4,000 draws. Each size runs in a process of its own, with
a store and a saved result. "rows" makes every row a unit; "effects" has units of ten rows, each
with a random effect to integrate out, and takes several times as long.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

SIZES = (10_000, 100_000)
CALIBRATION_ROWS = 500
STAGES = ("fit", "forecast", "score", "save")


def measure(case, held_out, folder):
    import pymc as pm

    import heldout as ho

    n, per_unit = CALIBRATION_ROWS + held_out, 10 if case == "effects" else 1
    draws = np.random.default_rng(0).normal(size=(n, 3))
    unit = np.arange(n) // per_unit
    effect = 0.3 * draws[unit, 1] * (case == "effects")
    table = pd.DataFrame({"id": unit, "x": draws[:, 0], "new": np.arange(n) >= CALIBRATION_ROWS})
    table["y"] = 1 + 0.5 * table["x"] + effect + 0.5 * draws[:, 2]

    def linear(design):
        mean = pm.Normal("a", 0, 2) + pm.Normal("b", 0, 2) * design["x"].to_numpy()
        if case == "rows":
            return mean
        own = pm.HalfNormal("spread", 1) * pm.Normal("u", dims="id")
        return mean + own[design["id"].cat.codes.to_numpy()]

    marks = [time.process_time()]

    def timed(result):
        marks.append(time.process_time())
        return result

    noise, new = ho.Normal(pm.HalfNormal.dist(1)), ho.Holdout("new", "new", "new_individuals")
    study = ho.Study(table, "y", "id", noise, new)
    fit = timed(ho.fit(study, {"linear": linear}, store=folder / "store"))
    began = time.perf_counter()
    forecast = timed(fit.predict())
    result = timed(forecast.score())
    timed(result.save(folder / "result.nc"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return dict(zip(STAGES, np.diff(marks), strict=True)) | {
        "wall after fit": time.perf_counter() - began,
        "peak GB": peak * (1 if sys.platform == "darwin" else 1024) / 1e9,
        "file MB": (folder / "result.nc").stat().st_size / 1e6,
        "unresolved": int(result.summary["n_unresolved"].sum()),
        "mean z2": result.summary["mean_z2"].iloc[0],
    }


def main(cases):
    rows = []
    for case in cases:
        for size in SIZES:
            printed = subprocess.check_output([sys.executable, __file__, "--one", case, str(size)])
            rows.append({"case": case, "rows": size} | json.loads(printed))
    table = pd.DataFrame(rows)
    table["CPU ms a row"] = 1000 * table[list(STAGES[1:])].sum(axis=1) / table["rows"]
    print("Stages in CPU seconds; the fit includes compiling.")
    print(table.round(2).to_string(index=False))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        with tempfile.TemporaryDirectory() as name:
            print(json.dumps(measure(sys.argv[2], int(sys.argv[3]), Path(name))))
    else:
        main(sys.argv[1:] or ["rows"])
