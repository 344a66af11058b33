"""The manual's `py` fragments, each run as it is written among the names that its page implies."""

import builtins
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from textwrap import dedent
from unittest import mock

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from support.report_studies import RIVALS, decay, decay_study, decay_table

import heldout as ho

DOCS = Path(__file__).resolve().parents[1] / "docs"
FRAGMENTS = {
    (page.stem, place): dedent(block[2])
    for page in sorted(DOCS.glob("*.md"))
    for place, block in enumerate(
        re.finditer(r"^( *)```py\n(.*?)^\1```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    )
}
COVERED = set()


def fragment(page, place=0):
    """A function that runs it, and returns its names with its last expression's value as `_`."""
    COVERED.add((page, place))

    def run(**given):
        names = {"__name__": "__main__", "ho": ho, "np": np, "pd": pd, "pm": pm} | given
        code = re.sub(r"^(?=[\w.]+\(.*\n\Z)", "_ = ", FRAGMENTS[page, place], flags=re.MULTILINE)
        exec(compile(code, f"{page}.md", "exec"), names)
        return names

    return pytest.mark.parametrize("run", [run], ids=[page])


def test_every_fragment_is_run():
    assert set(FRAGMENTS) == COVERED


@pytest.fixture
def oral():
    pytest.importorskip("antimony")
    return ho.ODEModel.from_antimony("""
        depot' = -depot; central' = depot - CL / V * central; conc := central / V
        depot = 0; central = 0; CL = 1; V = 10""")


def forecast_of(mechanism, table, **options):
    """From the priors, which takes a mechanism through every guard and needs no sampler."""
    everything = ho.Holdout("all", "TIME >= 0", "new_individuals")
    study = ho.Study(table, "DV", "ID", ho.Normal(1), everything, **options)
    points = ho.fit(study, {"m": mechanism}, store=None, draws=100).predict().points
    return points.set_index("row")["predicted"][np.flatnonzero(table["EVID"] == 0)].to_numpy()


def events(compartments):
    """For each compartment, two people who have a dose and a sample on each of two occasions."""
    rows = [
        (person, 24 * occasion + 2 * (1 - evid), evid, 100 * evid, cmt if evid else None, occasion)
        for person, cmt in enumerate(2 * compartments)
        for occasion in (0, 1)
        for evid in (1, 0)
    ]
    table = pd.DataFrame(rows, columns=["ID", "TIME", "EVID", "AMT", "CMT", "OCC"])
    return table.assign(DV=np.where(table["EVID"], np.nan, 5 + np.sin(table.index)))


@fragment("cluster")
def test_cluster(run):
    """Threads stand in for the scheduler and its client, in the fragment's imports alone."""
    dask = mock.MagicMock(Client=lambda _: ThreadPoolExecutor(2))
    imports = vars(builtins) | {"__import__": lambda *_: dask}
    study = decay_study(decay_table(2, (1, 2, 4)))
    found = run(study=study, mechanisms=RIVALS, __builtins__=imports)
    assert "right" in repr(found["result"])


@fragment("files")
def test_files(run):
    Path("pk.csv").write_text("id;µg\n1;1,5\n2;2,25\n", encoding="cp1252")
    assert run()["table"]["µg"].tolist() == [1.5, 2.25]


@fragment("individuals")
def test_individuals(run):
    to_bed = pytest.importorskip("bed_reader").to_bed
    rng = np.random.default_rng(0)
    people = pd.DataFrame(
        {"person": f"p{i}", "father": f"f{i // 2}", "mother": f"m{i // 2}", "site": "AB"[i // 24]}
        for i in range(48)
    ).assign(height=rng.normal(170, 6, 48))
    alleles = {"sid": ["rs1", "rs2"], "allele_1": ["A", "C"], "allele_2": ["G", "T"]}
    to_bed("cohort.bed", rng.binomial(2, 0.4, (48, 2)) * 1.0, alleles | {"iid": people["person"]})
    Path("weights.txt").write_text("variant\teffect_allele\tweight\nrs1\tA\t0.5\nrs2\tC\t-0.2\n")
    assert len(run(people=people)["result"].units) == 6


@fragment("mechanisms")
def test_correlated_effects(run):
    def mechanism(design):
        return run()["eta"][design["id"].cat.codes.to_numpy()].sum(axis=1)

    table = decay_table(2).rename(columns={"animal": "id"})
    study = ho.Study(table, "conc", "id", ho.Normal(1), ho.Holdout.random("new", 0.25))
    assert ho.plan(study, {"m": mechanism}).priors["m"]["eta"].endswith("one per id")


@fragment("mechanisms", 1)
def test_effects_by_occasion(run, oral):
    def mechanism(design):
        clearance = pm.LogNormal("clearance", 0, 0.3, dims="ID")
        return run(design=design, model=oral, clearance=clearance, volume=10)["_"]

    assert (forecast_of(mechanism, events(["depot"]), groups="OCC") > 0).all()


@fragment("noise")
def test_a_rivals_own_noise(run):
    plan = ho.plan(decay_study(), {"own": run(linear=decay(0.3))["_"]} | RIVALS)
    assert "calipers slip" in plan.text


@fragment("ode")
def test_routes(run, oral):
    def mechanism(design):
        return run(design=design, model=oral)["_"]

    predicted = forecast_of(mechanism, events([1, 2]))
    assert predicted[2] == pytest.approx(50 * (1 - np.exp(-0.2)), rel=1e-5)  # a 2 h infusion


@pytest.mark.slow
@fragment("petab")
def test_petab(run):
    pytest.importorskip("petab")
    from support import petab_problems as made

    names = {"low": "dose_1", "middle": "dose_30", "high": "dose_100"}
    tables = {
        "condition": [{"conditionId": names[name], "A": made.DOSES[name]} for name in names],
        "measurement": pd.DataFrame(made.measurements()).replace(names),
        "parameter": [made.parameter("k", 0.5), made.parameter("k_feedback", 0.1)],
    }
    model = f"{made.MODEL}; A => ; k_feedback * A^2; k_feedback = 0"
    for file, more in {"problem": "", "two_pools": "; A => B; A - B; B = 0"}.items():
        text = made.version1(file, model + more, **tables).read_text()
        Path(f"{file}.yaml").write_text(re.sub(r"\w+\.(tsv|xml)", rf"{file}/\g<0>", text))
    run()
    assert "two pools" in Path("report.html").read_text("utf-8")


@fragment("plan-and-record")
def test_choose_then_confirm(run):
    doses = {"choose": 4, "confirm": 8}
    holdouts = [ho.Holdout(name, f"dose == {d}", "dose_extrapolation") for name, d in doses.items()]
    found = run(forecast=ho.fit(decay_study(holdout=holdouts), RIVALS, draws=100).predict())
    summary = (
        found["confirmed"].summary[["mechanism", "holdout", "status"]].query("status != 'unscored'")
    )
    assert summary.values.tolist() == [["right", "confirm", "independent"]]


@fragment("variants")
def test_variants(run):
    pytest.importorskip("antimony")
    published = ho.ODEModel.from_antimony("""
        binding: drug + target -> ; drug * target; synthesis: -> target; ksyn
        drug = 1; target = 1; ksyn = 3""")
    (line,) = run(published=published)["inhibition"].equations
    assert line == "synthesis: -> target; ksyn / (1 + drug / IC50)"


@fragment("virtual-populations")
def test_virtual_populations(run, oral):
    def mechanism(design):
        return run(design=design, model=oral)["_"]

    assert (forecast_of(mechanism, events(["depot"])) > 0).all()
