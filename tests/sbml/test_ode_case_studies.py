"""Each ODE case study builds its study, and its mechanisms predict every row."""

import runpy
from pathlib import Path

import numpy as np
import pymc as pm
import pytest

pytestmark = pytest.mark.slow
FOLDER = Path(__file__).parents[2] / "case_studies"
SCORED = {  # calibration and held-out measurements
    "tmdd": (96, 96),
    "erlotinib_pkpd": (0, 0),
    "warfarin": (0, 0),
    "nilvadipine": (59, 44),
    "fujita": (144, 0),
}


@pytest.mark.parametrize("name", SCORED)
def test_a_case_study_is_ready_to_fit(name, request, monkeypatch):
    script = runpy.run_path(str(FOLDER / name / "run.py"))
    if name not in ("tmdd", "erlotinib_pkpd"):
        data = request.getfixturevalue("shared_data")
        monkeypatch.setenv("HELDOUT_DATA", str(data))
    if name == "fujita":
        study, mechanisms = script["make_comparison"](
            data / "petab-benchmarks/Fujita_SciSignal2010"
        )
    else:
        study, mechanisms = script["make_study"](), script["MECHANISMS"]
    measured = np.isfinite(study.y)
    assert ((measured & study.calibration).sum(), (measured & ~study.calibration).sum()) == SCORED[
        name
    ]

    design = study.design_for(np.arange(len(study.y)))
    design.attrs.update(unit=study.unit, observable=study.observable)
    for mechanism in mechanisms.values():
        with pm.Model(coords={study.unit: design[study.unit].cat.categories}):
            prediction = getattr(mechanism, "function", mechanism)(design)
        drawn = pm.draw(prediction, random_seed=1, mode="FAST_COMPILE")
        assert np.isfinite(drawn).all()
        assert drawn[measured].std() > 0
