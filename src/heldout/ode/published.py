"""A model's own values: as a table, in the plan, and as the centres of priors."""

import math
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from numbers import Real
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd
import sympy as sp

from heldout.errors import DataError
from heldout.ode.system import TIME, System, number, substitution
from heldout.tables.context import ModelAccount, current_study

_GENERATED_ID = re.compile(r"mw[0-9a-f]{8}_")  # SimBiology's


def nominal_warning(use: str) -> str:
    return (
        f"Nominal values {use}. If they were fitted to the held-out measurements, "
        "this forecast is not independent of them."
    )


@lru_cache(maxsize=32)
def starting_values(system: System) -> dict[str, float]:
    """Each symbol's value at time 0, before any dose or event. NaN if the model leaves it open."""
    known = dict(zip(system.parameters, map(number, system.defaults), strict=True))
    known |= dict.fromkeys([TIME, *system.dosing_rates], sp.S.Zero)
    known |= dict(zip(system.states, map(substitution(dict(known)), system.initial), strict=True))
    at_start = substitution(known)
    values = {name: at_start(formula) for name, formula in system.definitions.items()}
    return {name: float(x) if x.is_extended_real else math.nan for name, x in values.items()}


def symbol_frame(system: System) -> pd.DataFrame:
    symbols, values = system.symbols, starting_values(system)
    return pd.DataFrame(
        {
            "id": entry.id,
            "name": symbols.label(entry.id) if entry.local_id else entry.name,
            "kind": entry.kind,
            "compartment": symbols.label(entry.scope or "") if entry.kind == "species" else "",
            "value": values.get(entry.id, math.nan),
            "unit": str(entry.unit or ""),
        }
        for entry in symbols.entries.values()
    )


def account(system: System, given: Mapping[str, Any], outputs: Iterable[str]) -> ModelAccount:
    """``given`` has what replaces the model's own values, by id. Only a number is still fixed."""
    stated, fixed = system.stated, []
    for id_, value in (dict(stated.values) | dict(given)).items():
        if id_ in given and not (isinstance(value, Real | np.ndarray) and np.ndim(given[id_]) == 0):
            continue
        name = id_ if id_ in stated.described else system.symbols.in_formula(id_)
        name += "(0)" if id_ in system.state_names else ""
        fixed.append(f"{name} = {value:.6g}" if id_ in given else f"{name} = {value}")
    equations = [*stated.equations, *outputs]
    return {
        "source": stated.source,
        "digest": stated.digest,
        "equations": equations,
        "fixed": fixed,
        "names": [f"{id_}: {name}" for id_, name in stated.described.items()],
    }


def own_doses(system: System, dosed: Iterable[int]) -> list[str]:
    """A published model often gives its trial's regimen by an event, which a table only adds to."""
    names = {system.states[i]: system.symbols.label(system.state_names[i]) for i in dosed}
    return [
        f"The table doses {names[state]}, which the model's own event {event.name} also changes, "
        f"in every arm. If that is a dose, use model.variant(remove=[{event.name!r}])."
        for event in system.events
        for state, _ in event.assignments
        if state in names
    ]


def priors_around(system: System, names: str | Iterable[str], fold: float) -> dict[str, Any]:
    import pymc as pm

    if pm.Model.get_context(error_if_none=False) is None:
        raise DataError(
            "priors declares PyMC variables, and there is no PyMC model here.\n"
            "Call it inside a mechanism, and pass what it returns to predict."
        )
    if not (isinstance(fold, Real) and 1 < fold < math.inf):
        raise DataError(f"fold is {fold!r}.\nGive a factor above 1, such as 3.")
    ids = system.settable_ids([names] if isinstance(names, str) else names)
    spread, values = math.log(fold) / NormalDist().inv_cdf(0.975), starting_values(system)
    priors = {}
    for name, id_ in ids.items():
        label = system.symbols.label(id_)
        if not 0 < values[id_] < math.inf:
            raise DataError(
                f"The model's value of {label} is {values[id_]:g}, so no log-normal prior can be "
                "centred on it.\nGive it a prior of its own, in parameters."
            )
        shown = label if _GENERATED_ID.match(name) else name
        # netCDF, which stores the draws, allows no slash in a name.
        priors[name] = pm.LogNormal(shown.replace("/", " per "), math.log(values[id_]), spread)
    if priors and (study := current_study()):
        study.remarks.notes.append(nominal_warning("published with the model centre the priors"))
    return priors
