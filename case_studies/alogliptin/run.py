"""The fall in HbA1c under alogliptin, from the arm means of 14 trials, each left out in turn."""

import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pymc as pm
import rdata

import heldout as ho
from heldout.datasets import fetch
from heldout.noise import Supplied


def make_study():
    with warnings.catch_warnings(action="ignore"):  # that the file states no text encoding
        raw = rdata.read_rda(fetch("alog_pcfb.rda"))["alog_pcfb"]
    table = raw.rename(columns={"clinicaltrialGov_ID": "trial", "y": "change"})
    table["arm"] = table["trial"] + " " + table["treatment"].astype(str)
    return ho.Study(
        table[["trial", "arm", "dose", "time", "n", "change", "se"]],
        outcome="change",
        measured_in={"change": "% HbA1c", "dose": "mg a day", "time": "weeks"},
        n="n",
        sem="se",
        unit="arm",
        groups="trial",
        noise=ho.Normal(Supplied("patient_sd"), correlation_time=pm.LogNormal.dist(np.log(26), 1)),
        holdout=None,
    )


def emax(dose):
    return dose / (pm.LogNormal("ed50", np.log(10), 1) + dose)


def linear(dose):
    return dose / 50


def plateau(time):
    return 1 - pm.math.exp(-time / pm.LogNormal("onset", np.log(6), 0.7))


def waning(time):
    return plateau(time) * pm.math.exp(-time * pm.HalfNormal("loss", 0.02))


def hba1c(design, by_dose, by_time):
    """Trials differ in their placebo response, in the drug's effect and in their patients' SD."""
    dose, time = design["dose"].to_numpy(), design["time"].to_numpy()
    trial = design["trial"].cat.codes.to_numpy()

    def by_trial(name, mean, sd):
        typical, spread = pm.Normal(name, mean, sd), pm.HalfNormal(f"{name}_spread", 0.3)
        return pm.Normal(f"{name}_by_trial", typical, spread, dims="trial")[trial]

    # A change from baseline starts with no spread.
    grown = 1 - pm.math.exp(-time / pm.LogNormal("sd_onset", np.log(8), 0.7))
    pm.Deterministic("patient_sd", pm.math.exp(by_trial("log_sd", np.log(0.8), 0.5)) * grown)
    placebo = by_trial("placebo", 0, 0.5) * grown
    effect = pm.math.exp(by_trial("log_effect", np.log(0.8), 0.7))
    return placebo - effect * by_dose(dose) * by_time(time)


MECHANISMS = {
    "Emax, plateau": partial(hba1c, by_dose=emax, by_time=plateau),
    "Emax, waning": partial(hba1c, by_dose=emax, by_time=waning),
    "linear, plateau": partial(hba1c, by_dose=linear, by_time=plateau),
}

if __name__ == "__main__":
    result = ho.cross_validate(make_study(), MECHANISMS, leave_out="trial", seed=1)
    print(result)
    print(result.comparison.query("metric == 'log_score'").to_string())
    result.report("alogliptin.html")
    figure = ho.plots.held_out(result.folds["trial = NCT01263470"])  # the trial with most arms
    figure.savefig(Path(__file__).with_name("forecast.png"), dpi=130)
