"""EGF to Akt signalling: calibrate on steps of EGF, and forecast pulses and ramps.

python run.py FOLDER, where FOLDER is Fujita_SciSignal2010 of the PEtab benchmark collection.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import pymc as pm

import heldout as ho

# Medians from the time scale of the experiment and the one abundance that the model fixes, 68,190
# receptors a cell. None comes from the nominal values. Each prior's SD is one decade.
ABUNDANCE, PER_SECOND = 68190, 0.01
MEDIANS = {
    "EGFR_turnover": 1e-4,
    **{f"init_{protein}": ABUNDANCE for protein in ("EGFR", "AKT", "S6")},
    **{f"reaction_{i}_k1": PER_SECOND for i in (1, 3, 4, 6, 7, 8, 9)},
    **{f"reaction_{i}_k2": PER_SECOND for i in (1, 2, 5)},
    **{f"reaction_{i}_k1": PER_SECOND / ABUNDANCE for i in (2, 5)},
    **{f"scaling_{name}_tot": 3 / ABUNDANCE for name in ("pEGFR", "pAkt", "pS6")},
}
# Calibration hardly identifies these. Two abundances trade off against the scale factors and the
# binding rates, and two unbinding rates against the forward ones. Each stays at its prior's median.
FIXED = {name: MEDIANS[name] for name in ("init_AKT", "init_S6", "reaction_2_k2", "reaction_5_k2")}
# With degradation, chains also split between initial receptor numbers over two decades apart.
# The median is the number that synthesis and turnover maintain.
PUBLISHED = {"init_EGFR": ABUNDANCE}
# Without degradation, receptor turnover also drifts over three decades, against their first number.
NO_DEGRADATION = {"reaction_4_k1": 0, "EGFR_turnover": MEDIANS["EGFR_turnover"]}


def make_comparison(folder):
    def load(name):
        return ho.petab.load(Path(folder) / f"{name}Fujita_SciSignal2010.yaml")

    problem = (
        load("")
        .holding_out(load("test_data/input_pulse_"), name="pulses")
        .holding_out(load("test_data/input_ramp_"), name="ramps")
        .adding_noise("exponential(0.1)")
    )
    priors = {name: pm.LogNormal.dist(np.log(m), np.log(10)) for name, m in MEDIANS.items()}
    # A loose tolerance is safe: the fit tightens it if the likelihood depends on it.
    mechanism = partial(problem.mechanism, priors=priors, rtol=1e-4, atol=1e-6)
    return problem.study(), {
        "published": mechanism(fixed=FIXED | PUBLISHED),
        "no degradation": mechanism(fixed=FIXED | NO_DEGRADATION),
    }


if __name__ == "__main__":
    result = ho.assess(*make_comparison(sys.argv[1]), seed=1)
    print(result)
    result.report("fujita.html")
