"""CPU seconds to fit a case study, and to forecast and score it.

    python tests/benchmarks/scoring_cost.py SCRIPT [FOLDER]

SCRIPT is a case study's run.py, and FOLDER its data if it takes any. To compare two versions of
heldout, give both the same script. Each unit's score is printed, so that those can be compared too.
"""

import os
import runpy
import sys
import time

import pandas as pd

import heldout as ho


def case(script, *folder):
    names = runpy.run_path(script)
    if folder:
        return names["make_comparison"](*folder)
    return names["make_study"](), names.get("MECHANISMS") or names["mechanisms"]()


def timed(label, call):
    start = time.process_time()
    value = call()
    print(f"{label}: {time.process_time() - start:.0f} CPU s", flush=True)
    return value


if __name__ == "__main__":
    # On one core no work goes to other processes, whose time would not be counted.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    study, mechanisms = case(*sys.argv[1:])
    fit = timed("Fit", lambda: ho.fit(study, mechanisms, seed=1, store=None))
    result = timed("Forecast and score", lambda: fit.predict().score())
    with pd.option_context("display.width", 200, "display.max_columns", 12):
        print(result.units.to_string())
    print("Rows without a score:", result.points.log_score.isna().sum(), "of", len(result.points))
