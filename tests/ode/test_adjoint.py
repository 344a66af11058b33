"""The adjoint against the tangents, which are tested against closed forms and differences."""

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.graph.replace import vectorize_graph
from support.ode_models import (
    ORAL,
    SATURABLE,
    adjoint_jacobian,
    check_gradient,
    dose,
    model,
    network,
    problem,
)

import heldout as ho
from heldout.interrupts import STOP
from heldout.model.batched import Batched
from heldout.ode import linking
from heldout.ode.codegen import elimination, kernels
from heldout.ode.layout import Strategy
from heldout.ode.op import Solve
from heldout.ode.solving import ODEProblem

ADJOINT = Strategy.ADJOINT
TIGHT = {"rtol": 1e-9, "atol": 1e-12}


def assert_strategies_agree(solver, x, within=1e-6):
    """On each input's share of a random sum of the rows, per relative change of that input."""
    x, weights = np.asarray(x), np.random.default_rng(0).uniform(0.5, 1.5, solver.plan.n_rows)
    found = []
    for strategy in (Strategy.FORWARD, ADJOINT):
        solution = solver.solve_for(strategy, x)
        solution.raise_failure()
        gradient = solver.pull_back(strategy, x, solution.record, weights)
        found.append(gradient * np.where(x == 0, 1, x))
    size = np.abs(found[0]).max()
    assert_allclose(found[1], found[0], atol=within * size + 1e-9, equal_nan=False)
    return size


@pytest.mark.parametrize("text", [ORAL, SATURABLE], ids=["exact", "stepped"])
def test_every_nonmem_scenario(text, shared_data):
    table = pd.read_csv(shared_data / "nonmem-dosing/1001.csv")
    factors = {"lag": "LAGT", "bioavailability": "BIOAV", "rate": "RAT2", "duration": "DUR2"}
    text += "".join(f"; {column} = 1; by_{column} = 1" for column in factors.values())
    central = ho.Route("central", **{k: f"by_{c} * {c}" for k, c in factors.items()})
    options = {"routes": {1: ho.Route("depot"), 2: central}, "covariates": [*factors.values()]}
    options["carry"] = "forward"
    values = {"CL": 1.1, "KA": 1.5, "V": 20} | {f"by_{c}": 0.987 for c in factors.values()}
    assert table.ID.nunique() == 29
    for _, rows in table.groupby("ID"):
        solver = problem(text, rows, "central / V", values, **options, **TIGHT)
        assert assert_strategies_agree(solver, [values[name] for name in sorted(values)]) > 0.1


@pytest.mark.parametrize(("seed", "n", "looped"), [(1, 5, False), (2, 9, False), (3, 8, True)])
def test_random_networks(seed, n, looped, monkeypatch):
    if looped:
        monkeypatch.setattr(elimination, "LARGEST_UNROLLED", 0)
        monkeypatch.setattr(elimination, "LARGEST_UNROLLED_SOLVE", 0)
        monkeypatch.setattr(linking, "compiled", kernels.compiled.__wrapped__)
    text, _, start, rates = network(seed, n)
    values = {f"k{r}": rate for r, rate in enumerate(rates)} | {"s0": start[0]}
    solver = problem(text, [0.01, 0.3, 5], "s1 * s2 + s3", values, **TIGHT)
    assert assert_strategies_agree(solver, [values[name] for name in sorted(values)]) > 0.01
    assert solver.uses_adjoint


def test_a_linear_model_or_inputs_that_move_no_state_go_by_tangents():
    assert problem(SATURABLE, dosed(), "central", ["CL", "KA"]).uses_adjoint
    assert not problem(SATURABLE + "; a = 1", dosed(), "a * central", ["a"]).uses_adjoint
    assert not problem(ORAL, dosed(range(1, 9)), "central", ["CL", "KA"]).uses_adjoint
    assert problem(SATURABLE, dosed(range(1, 9)), "central", ["CL", "KA"]).uses_adjoint


@pytest.mark.slow
def test_sbml_cases_with_events(shared_data):
    suite = shared_data / "sbml-test-suite"
    index = pd.read_csv(suite / "index.csv", dtype=str).query("in_scope == 'yes'")
    felt = 0
    for case in index[index.tags.str.contains("Event")].case:
        system = ho.ODEModel.from_sbml(next((suite / case).glob("*.xml")))
        values = {n: v for n, v in system.parameters.items() if np.isfinite(v)}
        values |= {} if values else dict.fromkeys(system.states, 0.7)
        # Off the round times at which events fire, where a derivative is one-sided.
        times = 0.9871 * pd.read_csv(suite / case / f"{case}-results.csv").iloc[:, 0]
        tensors = {name: pt.dscalar() for name in values}
        total = " + ".join(f"{i + 1} * {name}" for i, name in enumerate(system.states)) or "time"
        solve = system.predict(times.to_frame("time"), total, tensors, **TIGHT).owner.op
        if values:
            x = [values[name] for name in sorted(values)]
            felt += assert_strategies_agree(solve.problem, x, 1e-5) > 1e-6
    assert felt > 60


# At these values x does not move, so its own error says nothing about its derivatives.
AT_REST = "x' = kin - kout * x^2 * (1 + effect * c); c' = -c; c = 0; x = 2; kin = 0.04"
AT_REST += "; kout = 0.01; effect = 0"


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ([300], {}),
        ([0, 1], {"equilibrate": True}),
        ([dose(0, 1, "c", ss=1, ii=1), 0.5], {}),
    ],
    ids=["in time", "equilibrated", "steady dose"],
)
def test_derivatives_move_while_the_states_rest(rows, options):
    check_gradient(AT_REST, rows, "x", {"kin": 0.04, "kout": 0.01}, **options)


def dosed(ids=(1,)):
    table = ho.regimen([1, 30, 100], 100, "depot", every=12, doses=8, ids=ids)
    return table.assign(amt=table.amt * table.id)


def test_a_tape_that_is_cut_into_pages_or_not_kept_gives_the_same_gradient(monkeypatch):
    def gradient(budget=None):
        solver = problem(SATURABLE, dosed(), "central", ["CL", "KA", "VM"])
        solver.tape_budget = budget or solver.tape_budget
        return adjoint_jacobian(solver, [1, 1.5, 2])

    whole = gradient()
    assert_array_equal(gradient(budget=1), whole)
    assert_array_equal(gradient(budget=2000), whole)
    monkeypatch.setattr(linking, "LONGEST_PAGE", 300)
    assert_array_equal(gradient(), whole)


@pytest.mark.parametrize("strategy", [Strategy.FORWARD, ADJOINT])
def test_weights_and_failures_spoil_only_what_they_touch(strategy):
    routes = {"depot": ho.Route("depot", lag=2)}  # so the first sample is 0 whatever the inputs
    y = model(SATURABLE).predict(dosed([1, 2]), "central", {"CL": pt.dvector()}, routes=routes)
    solver, rows = y.owner.op.problem, len(dosed())

    def finite(x, changes):
        weights = np.ones(2 * rows)
        for row, weight in changes:
            weights[row] = weight
        record = solver.solve_for(strategy, x).record
        return np.isfinite(solver.pull_back(strategy, x, record, weights)).tolist()

    assert finite([1, 1], [(1, np.nan)]) == [True, True]
    assert finite([1, 1], [(rows - 1, np.inf)]) == [False, True]
    assert finite([1, np.nan], []) == [True, False]
    assert finite([1, np.nan], [(slice(rows, None), 0)]) == [True, True]


@pytest.mark.parametrize("strategy", [Strategy.FORWARD, ADJOINT])
def test_threads_change_no_gradient(strategy):
    x = np.random.default_rng(3).lognormal(size=(20, 2))
    found = []
    for threads in (1, 3):
        solver = problem(SATURABLE, dosed(range(1, 8)), "central", ["CL", "KA"])
        solution = solver.solve_for(strategy, x, threads)
        found.append(solver.pull_back(strategy, x, solution.record, solution.values, threads))
    assert_array_equal(*found)


def test_an_interrupt_ends_the_way_back(monkeypatch):
    solver = problem(SATURABLE, dosed(), "central", ["CL"])
    solution = solver.solve_for(ADJOINT, [1])
    monkeypatch.setattr("heldout.ode.solving._WORTH_LISTENING", np.inf)
    STOP[0] = 1
    try:
        with pytest.raises(KeyboardInterrupt):
            solver.pull_back(ADJOINT, [1], solution.record, solution.values)
    finally:
        STOP[0] = 0


@pytest.fixture(params=[Strategy.FORWARD, ADJOINT])
def graph(request):
    """Inputs, a prediction whose gradient goes by the given strategy, and its Jacobian."""
    x = pt.tensor(shape=(2,))
    y = model(SATURABLE).predict(dosed([1, 2, 3, 4]), "central", {"CL": x[0], "KA": x[1]})
    y.owner.op.problem.strategy = request.param
    return x, y, y.owner.op.problem.jacobian


@pytest.mark.filterwarnings("error:Numba will use object mode")
def test_a_compiled_gradient_takes_one_solve(graph):
    x, y, jacobian = graph
    function = pytensor.function([x], [y, pt.grad((y**2).sum() / 2, x)], mode="NUMBA")
    assert sum(isinstance(node.op, Solve) for node in function.maker.fgraph.apply_nodes) == 1
    values, gradient = function([1.0, 1.5])
    assert_allclose(gradient, values @ jacobian([1.0, 1.5]), rtol=1e-4)


def test_a_batch_of_gradients_in_numpy_takes_one_solve(graph, monkeypatch):
    x, y, jacobian = graph
    draws = np.random.default_rng(4).lognormal(size=(4, 2))
    expected = [jacobian(draw).sum(0) for draw in draws]
    calls, solve = [], ODEProblem.solve_for
    monkeypatch.setattr(ODEProblem, "solve_for", lambda *args: calls.append(1) or solve(*args))
    _, gradient = Batched([x], [y, pt.grad(y.sum(), x)])(draws)
    assert len(calls) == 1
    assert_allclose(gradient, expected, rtol=1e-4)


def test_a_jacobian_by_many_weights_or_by_a_tangent(graph):
    x, y, jacobian = graph
    weights, point = y.type(), np.array([1.0, 1.5])
    by_rows = vectorize_graph(pt.grad(y @ weights, x), {weights: pt.eye(y.type.shape[0])})
    pushed = pt.grad(pt.grad(y @ weights, x)[1], weights)
    mode = pytensor.compile.Mode("py", None)
    function = pytensor.function([x, weights], [by_rows, pushed], mode, on_unused_input="ignore")
    rows, column = function(point, np.ones(y.type.shape))
    assert_allclose(rows, jacobian(point), rtol=1e-4, atol=1e-4)
    assert_allclose(column, jacobian(point)[:, 1], rtol=1e-9)
