"""What the plan and the report say of each rival, and of how they differ."""

import hashlib
import importlib
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from support.report_studies import decay, decay_study, decay_table

import heldout as ho
from heldout import views
from heldout.checks import contrast
from heldout.model.source_code import code_of, without_folders
from heldout.ode.sbml.document import antimony_to_sbml

FLOOR = 0.01


def scaled(design, rate, power=1):
    """Decay of <b>dose</b>, from /home/ada/project/notes.txt."""
    return np.maximum(decay(rate)(design) ** power, FLOOR)  # a private remark


def apart(study, mechanisms):
    found = contrast.differences(ho.plan(study, mechanisms).mechanisms)
    return {name: {own.kind: own.lines for own in lines} for name, lines in found.items()}


def test_plain_python_rivals_differ_by_their_constants_priors_and_code():
    def fitted(design):
        return scaled(design, 0.3) * pm.LogNormal("gain", 0, 1)

    rivals = {"slow": partial(scaled, rate=0.2), "fast": partial(scaled, rate=0.3), "free": fitted}
    assert apart(decay_study(), rivals) == {
        "slow": {"Fixed values": ["rate = 0.2"]},
        "fast": {"Fixed values": ["rate = 0.3"]},
        "free": {
            "Priors": ["gain ~ LogNormal(0, 1)"],
            "Code": ["return scaled(design, 0.3) * pm.LogNormal('gain', 0, 1)"],
        },
    }


def test_code_is_found_behind_closures_lambdas_and_objects():
    class Scaled:
        """An object."""

        def __init__(self):
            self.gain, self.unread, self.table = 2, 3, np.arange(5)

        def __call__(self, design):
            return self.gain * self.table

    first, second = (lambda d: d + 1), (lambda d, k=FLOOR: d + 2 * k)
    assert code_of(first)["code"] == ["lambda d: d + 1"]
    assert code_of(second)["code"] == ["lambda d, k=FLOOR: d + 2 * k"]
    assert code_of(second)["constants"] == ["k = 0.01"]
    assert code_of(decay(0.25))["constants"] == ["gain = 1", "rate = 0.25"]
    chosen = code_of(partial(lambda design, shape: shape(design, 1), shape=scaled))
    assert "shape = scaled" in chosen["constants"]
    assert "def scaled(design, rate, power=1):" in chosen["code"]
    found = code_of(Scaled())
    assert (found["description"], found["constants"]) == ("An object.", ["self.gain = 2"])


def test_a_file_that_was_edited_since_its_import_is_not_quoted(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    file = tmp_path / "edited_rival.py"
    file.write_text("def rival(design):\n    return 0.5 * design\n")
    rival = importlib.import_module("edited_rival").rival
    file.write_text("def rival(design):\n    return 0.75 * design\n")
    assert code_of(rival)["code"] == []


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("read('/home/ada/my models/a.xml')", "read('…/a.xml')"),
        (r"read('C:\\Users\\ada\\a.xml')", "read('…/a.xml')"),
        ("From ~/work/a.xml and /mnt/x/b.xml.", "From …/a.xml and …/b.xml."),
        ("CL/F in mL/min/kg, a / b / c, 'x'/2, see https://doi.org/10.1/a", None),
    ],
)
def test_folders_are_cut_and_ratios_are_not(text, shown):
    assert without_folders(text) == (shown or text)


def test_words_are_no_part_of_the_fingerprint_and_what_cannot_be_listed_is_owned_up_to():
    def rival(weights, words):
        def mechanism(design):
            return decay(0.3)(design) * weights.sum()

        mechanism.__doc__ = words
        return mechanism

    rivals = {"a": rival(np.ones(1), "One."), "b": rival(np.ones(1), "Two.")}
    plan = ho.plan(decay_study(), rivals | {"c": rival(np.ones(2), "")})
    said = contrast.likeness(plan.mechanisms)
    assert said["a"] == 'It is the same model as "b".'
    assert "in something that is not listed" in said["c"]
    assert "Description: Two." in plan.text


def test_a_loaded_result_reports_them_as_text_and_without_paths(no_figures):
    rivals = {"slow": partial(scaled, rate=0.2), "fast": partial(scaled, rate=0.3)}
    ho.assess(decay_study(), rivals, store=None, draws=100).save("result.nc")
    loaded = ho.load("result.nc")
    page = loaded.report().read_text(encoding="utf-8")
    assert "Decay of &lt;b&gt;dose&lt;/b&gt;, from …/notes.txt." in page
    assert "<code>rate = 0.2</code>" in page
    assert "slow Fixed values: rate = 0.2" in " ".join(repr(loaded).split())
    for private in ("/home/ada", "a private remark", str(Path(__file__).parent)):
        assert private not in page + loaded.forecast.plan.text


def test_an_ode_model_gives_its_file_equations_and_what_is_still_fixed(tmp_path):
    pytest.importorskip("antimony")
    text = """function half(x); x / 2; end
        compartment cell = 2; species A in cell = 8, $S in cell = 1
        loss: 2 A + $S -> ; k * half(A) * WT; A is "free drug"; k = 0.3; WT = 1; gain = 5; F = 1
        seen := gain * F * A; at 1 after (time > 3): A = A / 2"""
    (file := tmp_path / "model.xml").write_bytes(antimony_to_sbml(text))
    model = ho.ODEModel.from_sbml(file)

    def rival(own, gain):
        def mechanism(design):
            given = {"k": pm.LogNormal("k", 0, 1), "gain": gain}
            return own.predict(design, "seen", given, covariates="WT")

        return mechanism

    study = decay_study(decay_table(1).assign(WT=1.0))
    rivals = {"whole": rival(model, 2), "cut": rival(model.variant(replace={"loss": "k"}), 3)}
    plan = ho.plan(study, rivals)
    (found,) = plan.mechanisms["whole"]["models"]
    assert found["source"] == "model.xml"
    assert found["digest"] == hashlib.sha256(file.read_bytes()).hexdigest()
    assert found["equations"] == [
        "loss: 2 [free drug] + $S ->; k * half([free drug]) * WT",
        "seen := gain * F * [free drug]",
        "at 1 after (time > 3): [free drug] = [free drug] / 2",
        "half(x) := x / 2",
        "observed: seen",
    ]
    assert set(found["fixed"]) == {"[free drug](0) = 8", "S = 1", "cell = 2", "gain = 2", "F = 1"}
    assert str(tmp_path) not in plan.text
    cut = {own.kind: own.lines for own in contrast.differences(plan.mechanisms)["cut"]}
    assert cut["Equations"] == ["loss: 2 [free drug] + $S ->; k"]
    assert cut["Fixed values"] == ["gain = 3"]


def test_equations_have_ids_for_long_names_and_tiny_values_are_short(no_figures):
    pytest.importorskip("antimony")
    generated = "mw6cce2109_0e32_4dd9_98ec_41173e8ef07d"
    model = ho.ODEModel.from_antimony(f"""
        function law({generated}); 2 * {generated}; end
        {generated} = 0.15; {generated} is "k"; A = 8; A is "drug (venous blood plasma)"
        mwa3cb4a9b_d628_4807_8847_bdcd9b40c7f1: A -> ; law({generated}) * A + leak + drip
        leak = 1; drip = 1""")

    def rival(drip):
        return lambda design: model.predict(design, "A", {"leak": 1 / 120_000, "drip": drip})

    rivals = {"a": rival(2.0001e-7), "b": rival(2.0002e-7)}
    result = ho.assess(decay_study(decay_table(1)), rivals, store=None, draws=100)
    page = result.report().read_text(encoding="utf-8")
    lines = ["law(k) := 2 * k", "mwa3cb4a9b…: A -&gt;; law(k) * A + leak + drip", "A(0) = 8"]
    lines += ["A: drug (venous blood plasma)", "leak = 8.33e-6", "drip = 2.0001e-7"]
    assert [line for line in lines if f"<code>{line}</code>" not in page] == []
    assert "leak = 8.33333e-06" in result.forecast.plan.text


def test_among_many_knockouts_each_is_set_against_what_most_share():
    lines = [f"r{i}: A -> ; k{i} * A" for i in range(200)]

    def knockout(i):
        model = {
            "source": "m.xml",
            "digest": "0",
            "equations": lines[:i] + lines[i + 1 :],
            "fixed": [],
        }
        return {"digest": str(i), "priors": {}, "lines": [], "models": [model]}

    rivals = {f"no r{i}": knockout(i) for i in range(20)}
    assert contrast.differences(rivals)["no r7"] == [("Lacks the equations", [lines[7]], "")]
    written = sum(len(text) for _, own in contrast.in_words(rivals) for _, text in own)
    assert written < 3 * len("".join(lines))


def test_twenty_rivals_are_all_in_the_tables_and_six_in_the_figures(no_figures):
    rates = np.linspace(0.11, 0.49, 20)
    rivals = {f"k{rate:.2f}": decay(rate) for rate in rates}
    result = ho.assess(decay_study(decay_table(2)), rivals, store=None, draws=100)
    best = set(result.summary.nsmallest(6, "rank")["mechanism"])
    figure = ho.plots.observed_predicted(views.leading(result))
    assert {ax.get_title() for ax in figure.axes} == best
    page = result.report().read_text(encoding="utf-8")
    assert "the best 6 of 20 mechanisms" in page
    assert all(f"<code>rate = {rate:.10g}</code>" in page for rate in rates)
    assert len(repr(result).splitlines()) < 90


def test_balance_counts_each_individual_once_and_zero_is_zero(no_figures):
    people = pd.DataFrame({"id": range(6), "weight": [50.1, 70.2, 90.3, 60, 80, 100]})
    table = people.loc[[0] * 10 + [1, 2, 3, 4, 5]].assign(time=[*range(10), 0, 0, 0, 0, 0])
    table["centred"] = table["weight"] - 70.2
    table["y"] = np.random.default_rng(0).normal(size=len(table))
    study = ho.Study(table, "y", "id", ho.Normal(1), ho.Holdout("new", "id > 2", "new_individuals"))
    balance = {own["column"]: own for own in study.challenges["new"]["balance"]}
    assert balance["weight"]["calibration"] == pytest.approx(70.2)
    assert balance["weight"]["calibration_sd"] == pytest.approx(20.1 * np.sqrt(2 / 3))
    assert balance["centred"]["calibration"] == 0
    rivals = {"a": lambda d: 0.3 + 0 * d["weight"], "b": lambda d: 0.1 + 0.2 + 0 * d["weight"]}
    page = ho.assess(study, rivals, store=None, draws=100).report().read_text(encoding="utf-8")
    assert "Each id counts once" in page
    assert (
        "e-1" not in page.replace("−", "-").partition("</style>")[2].partition('id="provenance"')[0]
    )
