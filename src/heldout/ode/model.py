"""`ODEModel`: a published or typed model, solved over an event table."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import pandas as pd
import sympy as sp

from heldout.errors import DataError
from heldout.ode.plan import Formulas, Input, Plan, Value
from heldout.ode.problem import ATOL, MAX_STEPS, RTOL, Problem
from heldout.ode.routes import ARGUMENTS, Dosing, Route, as_routes
from heldout.ode.schedule import write_scripts
from heldout.ode.system import System
from heldout.ode.table import EventTable, is_blank
from heldout.study.columns import find, label, labels, listing, name_rows

Carry = Literal["forward", "backward"]


class ODEModel:
    """Ordinary differential equations with doses and events, compiled on first use.

    A species' symbol means what it means in SBML: a concentration, unless the species has only
    substance units. A dose is an amount.
    """

    def __init__(self, system: System) -> None:
        self.system = system

    @classmethod
    def from_antimony(cls, text: str) -> "ODEModel":
        """The model that Antimony text describes."""
        from heldout.ode.sbml import read_antimony

        return cls(read_antimony(text))

    @classmethod
    def from_sbml(cls, path: str | os.PathLike[str]) -> "ODEModel":
        """The model in an SBML file."""
        from heldout.ode.sbml import read_sbml

        return cls(read_sbml(path))

    @property
    def states(self) -> tuple[str, ...]:
        return self.system.state_names

    @property
    def parameters(self) -> dict[str, float]:
        """The constants that the model states as numbers; NaN for one that it leaves open."""
        pairs = zip(self.system.parameter_names, self.system.defaults, strict=True)
        return {name: value for name, value in pairs if name in self.system.settable}

    def __repr__(self) -> str:
        return f"ODEModel(states: {listing(self.states)}; parameters: {listing(self.parameters)})"

    def predict(
        self,
        design: pd.DataFrame,
        output: str | Mapping[Any, str],
        parameters: Mapping[str, Any] | None = None,
        *,
        observable: str | None = None,
        **options: Any,
    ) -> Any:
        """A differentiable tensor with one value per row of `design`; NaN where a solve failed.

        `output` is an expression in the model's symbols, or a dict of them by the values of the
        `observable` column (the study's, by default). A row of no observable, such as a dose, gets
        the first of them. `parameters` may hold tensors. The other options are `simulate`'s.
        """
        import pytensor.tensor as pt

        from heldout.ode.op import Solve

        if not isinstance(output, str | Mapping) or not output:
            raise DataError(
                f"The output is {output!r}.\nGive an expression, or a dict of them by observable."
            )
        request = _Request(self.system, design, parameters, **options)
        if isinstance(output, str):
            texts, chosen = [output], np.zeros(len(design), int)
        else:
            texts, chosen = list(output.values()), _observables(request.events, output, observable)
        problem = request.problem(texts, chosen[:, None].tolist())
        # Scalars go first, as one vector, so that a typical model's graph has a single join.
        scalars = [x for x in request.tensors if x.ndim == 0]
        parts = [pt.stack(scalars)] if scalars else []
        count = len(request.events.ids)
        parts += [pt.specify_shape(x, count) for x in request.tensors if x.ndim]
        return Solve(problem)(pt.concatenate(parts) if parts else np.empty(0))

    def simulate(
        self,
        table: pd.DataFrame,
        outputs: str | Sequence[str] | Mapping[str, str],
        parameters: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> pd.DataFrame:
        """Each of `outputs` at each row of `table`. A failed solve raises `SolveError`.

        The columns ``id time evid amt cmt rate ii addl ss mdv`` are found in any letter case and
        mean what they do in NONMEM. Only ``time`` is required.

        Parameters
        ----------
        outputs
            Expressions in the model's symbols and ``time``, or a dict of them by column name.
        parameters
            By name, a number or one per individual: in the order of a categorical ID's
            categories, else of the sorted IDs, or as a Series or dict by ID. A state's name sets
            its initial value.
        routes
            A `Route` for each CMT value that is not a state's name.
        covariates
            Columns that set the model parameter of their name, or a dict of columns by parameter.
        carry
            For a covariate that changes: a row's value holds from that row on (``"forward"``), or
            since the row before (``"backward"``, NONMEM's rule).
        start
            When the states have their initial values: 0, another time, or ``"first"`` for each
            individual's first record.
        equilibrate
            Run to the undosed steady state at the start, and after each reset.
        columns
            The table's own names for items, as in ``{"time": "day", "id": "animal"}``.
        returning_ids
            Whether an ID that returns after another is the ``"same"`` person or a ``"new"`` one.
        rtol, atol, max_steps
            Each step's error stays below ``atol + rtol * |state|`` (1e-9 and 1e-6), in at most
            `max_steps` steps (100,000) between one row or dose and the next.
        """
        if not isinstance(outputs, Mapping):
            outputs = {text: text for text in ([outputs] if isinstance(outputs, str) else outputs)}
        request = _Request(self.system, table, parameters, **options)
        if request.tensors:
            raise DataError(
                "simulate was given a PyTensor variable as a parameter.\n"
                "Give numbers, or use predict inside a mechanism."
            )
        each_row = [range(len(outputs))] * len(table)
        solution = request.problem(list(outputs.values()), each_row).solve()
        solution.raise_failure()
        values = solution.values.reshape(len(table), len(outputs))
        return pd.DataFrame(values, index=table.index, columns=list(outputs))


# A mechanism is rebuilt for every held-out unit, so the symbolic work is remembered.
@lru_cache(maxsize=128)
def _freeing(system: System, names: frozenset[str]) -> System:
    return system.freeing(names)


@lru_cache(maxsize=1024)
def _parse(system: System, text: str) -> sp.Expr:
    return system.parse(text)


class _Request:
    """The arguments that `predict` and `simulate` share, checked."""

    def __init__(
        self,
        system: System,
        table: pd.DataFrame,
        parameters: Mapping[str, Any] | None,
        *,
        routes: Mapping[Any, Route | str] | None = None,
        covariates: str | Iterable[str] | Mapping[str, str] | None = None,
        carry: Carry | None = None,
        start: float | Literal["first"] = 0.0,
        equilibrate: bool = False,
        columns: Mapping[str, str] | None = None,
        returning_ids: Literal["same", "new"] | None = None,
        rtol: float = RTOL,
        atol: float = ATOL,
        max_steps: int = MAX_STEPS,
    ) -> None:
        if carry not in (None, "forward", "backward"):
            raise DataError(f"carry is {carry!r}.\nUse 'forward' or 'backward'.")
        given = dict({} if parameters is None else parameters)
        if not isinstance(covariates, Mapping):
            names = [covariates] if isinstance(covariates, str) else covariates
            covariates = {name: name for name in (() if names is None else names)}
        if both := [name for name in covariates if name in given]:
            raise DataError(
                f"{listing(both)} would be set by both covariates and parameters.\n"
                "Take each out of one of them."
            )
        declared = as_routes(routes)
        named = {getattr(route, a) for route in declared.values() for a in ARGUMENTS}
        own = {name for name in (*given, *covariates) if name in named} - set(system.definitions)
        self._system = _freeing(system, frozenset({*given, *covariates} - own))
        self.events = EventTable(table, start, columns or {}, returning_ids)
        self._dosing = Dosing(self.events, self._system, declared, own)
        self._covariates = {n: self.events.covariate(c, carry) for n, c in covariates.items()}
        self._settings, self._rules = (rtol, atol, max_steps), (carry == "backward", equilibrate)

        self.tensors: list[Any] = []
        self._n_inputs = 0
        values = {name: self._checked(name, given[name]) for name in sorted(given)}
        in_input_order = sorted(values, key=lambda name: values[name].ndim)
        self._parameters = {name: self._per_individual(values[name]) for name in in_input_order}

    def _checked(self, name: str, value: Any) -> Any:
        """A tensor or an array: a scalar, or one value per individual."""
        ids = self.events.ids
        if isinstance(value, pd.Series | Mapping):
            value = _by_id(name, value, ids)
        if isinstance(value, list | tuple) and any(hasattr(x, "owner") for x in value):
            import pytensor.tensor as pt

            value = pt.stack(value)
        if hasattr(value, "owner"):
            shape = value.type.shape
        else:
            value = pd.to_numeric(np.ravel(value), errors="coerce").reshape(np.shape(value))
            if np.iscomplexobj(value) or np.isnan(value := value.astype(float)).any():
                raise DataError(f"The parameter {name} is not a number.\nGive it a number.")
            shape = value.shape
        if shape not in ((), (None,), (len(ids),)):
            raise DataError(
                f"The parameter {name} has shape {shape}, for {len(ids)} individuals.\n"
                "Give one value, or one per individual. List a column under covariates instead."
            )
        return value

    def _per_individual(self, value: Any) -> list[Value]:
        count = len(self.events.ids)
        if isinstance(value, np.ndarray):
            return np.broadcast_to(value, count).tolist()
        self.tensors.append(value)
        first = self._n_inputs
        self._n_inputs += count if value.ndim else 1
        return [Input(first + i * value.ndim) for i in range(count)]

    def problem(self, texts: Sequence[str], chosen: Sequence[Sequence[int]]) -> Problem:
        if wrong := [text for text in texts if not isinstance(text, str)]:
            raise DataError(f"An output is {wrong[0]!r}.\nWrite it as text, such as 'central / V'.")
        outputs = tuple(_parse(self._system, text) for text in texts)
        formulas = Formulas(self._system, outputs, routes=tuple(self._dosing.formulas))
        scripts = write_scripts(
            formulas, self.events, self._dosing, chosen, self._parameters, self._covariates,
            *self._rules,
        )  # fmt: skip
        plan = Plan(formulas, scripts, self._n_inputs, sum(map(len, chosen)))
        return Problem(plan, *self._settings)


def _by_id(name: str, values: Any, ids: list[Any]) -> list[Any]:
    known = {label(key): value for key, value in values.items()}
    missing = [value for value in ids if label(value) not in known]
    if missing or len(known) < len(values):
        raise DataError(
            f"The parameter {name} is given by ID, but "
            f"{f'lacks {listing(missing)}' if missing else 'repeats an ID'}.\n"
            "Index it by ID, or pass a plain array in the order of the individuals."
        )
    return [known[label(value)] for value in ids]


def _observables(events: EventTable, output: Mapping[Any, str], column: str | None) -> np.ndarray:
    """Each row's place in `output`."""
    table = events.table
    column = column or table.attrs.get("observable") or find(table, "observable")
    column = column or find(table, "dvid") or find(table, "ytype")
    if column is None:
        raise DataError(
            "The output is a dict, but no column says which rows are of which observable.\n"
            "Name that column with observable=."
        )
    cells = table[events.column(column, "the observable")]
    places = {label(key): place for place, key in enumerate(output)}
    names = labels(cells)
    chosen = np.array([places.get(name, -1) for name in names.tolist()], int)
    if (unknown := events.measured & (chosen < 0) & ~is_blank(cells)).any():
        raise DataError(
            f"The output has no expression for {column} {listing(np.unique(names[unknown]))}, in "
            f"{name_rows(unknown)}.\nAdd one; it has {listing(places)}."
        )
    return np.maximum(chosen, 0)
