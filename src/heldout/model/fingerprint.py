"""A digest of a model's graph and constants: a comment changes nothing, a prior does."""

from types import FunctionType
from typing import Any

import numpy as np
import pandas as pd
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, Op, Type, Variable
from pytensor.graph.traversal import toposort
from pytensor.misc.frozendict import frozendict

from heldout.internals import logcdf_rules, logprob_rules
from heldout.model.batched import GRAPH_LOCK, Tensor
from heldout.model.graph import Graph
from heldout.model.reach import Reach, digest

__all__ = ["digest", "fingerprint_and_code", "graph_fingerprint", "record_fingerprint"]


def graph_fingerprint(graph: Graph) -> str:
    """Covers the prediction, noise, priors, transforms, potentials, starts and the rows' inputs."""
    return _Walk().model(graph)


def fingerprint_and_code(graph: Graph) -> tuple[str, bool]:
    """Also whether part of the model is code and no graph, and so may read what no digest sees."""
    walk = _Walk()
    return walk.model(graph), walk.found_code


def record_fingerprint(graph: Graph) -> str:
    """Covers what a fit keeps beside its parameters: named quantities and the labels of axes."""
    model, walk = graph.model, _Walk()
    names = {v: v.name for v in (*model.free_RVs, *model.deterministics)}
    labels = dict(model.named_vars_to_dims), dict(model.coords)
    return digest(walk.structure(list(model.deterministics), names), walk.reach(labels))


class _Walk:
    def __init__(self) -> None:
        self.reach = Reach(self._special)
        self.found_code = False

    def model(self, graph: Graph) -> str:
        model = graph.model
        outputs = [*graph.outputs, *model.free_RVs, *model.potentials]
        names = {rv: rv.name for rv in model.free_RVs}
        parameters = []
        for p in graph.parameters:
            names[p.value] = f"unconstrained {p.name}"
            if (transform := model.rvs_to_transforms[p.rv]) is not None:
                with GRAPH_LOCK:
                    outputs.append(transform.backward(p.value, *p.rv.owner.inputs))
                    outputs.append(transform.log_jac_det(p.value, *p.rv.owner.inputs))
            start = model.rvs_to_initial_values[p.rv]
            if isinstance(start, Variable):
                outputs.append(start)
                start = "symbolic"
            parameters.append((p.name, p.shape, p.levels, transform is None, self.reach(start)))
        declared = [] if graph.is_distribution else graph.noise
        noise = [digest(own.family, rows, list(given)) for own, rows, given in declared]
        if graph.courses:
            noise.append(digest(pd.factorize(graph.courses.code)[0], graph.courses.time))
        return digest(self.structure(outputs, names), parameters, noise, graph.is_distribution)

    def structure(self, outputs: list[Tensor], names: dict[Tensor, Any]) -> str:
        seen: dict[Tensor, str] = {}

        def name(variable: Tensor) -> str:
            if variable not in seen:
                if isinstance(variable, Constant):
                    content = self.reach(variable.data)
                elif isinstance(variable, SharedVariable):
                    value = variable.get_value(borrow=True)
                    content = "rng" if isinstance(value, np.random.Generator) else self.reach(value)
                else:
                    content = repr(names.get(variable))
                seen[variable] = digest(content, getattr(variable.type, "dims", None))
            return seen[variable]

        for node in toposort(outputs):
            whole = digest(self.reach(node.op), [name(v) for v in node.inputs])
            for i, output in enumerate(node.outputs):
                seen[output] = digest(whole, i, names.get(output))
        return digest([name(v) for v in outputs])

    def _special(self, value: Any) -> str | None:
        if isinstance(value, Op):
            return self._operation(value)
        if isinstance(value, Variable):
            return self.structure([value], {})
        if isinstance(value, frozendict):
            hash(value)  # which it keeps once asked, and would then digest differently
        if isinstance(value, Type):
            return str(value)
        if type(value).__module__.startswith("heldout.ode"):
            known = getattr(value, "fingerprint", None)
            return known or getattr(getattr(value, "system", value), "digest", None)
        return None

    def _operation(self, op: Any) -> str:
        if isinstance(getattr(op, "fingerprint", None), str):
            return digest(op.fingerprint, getattr(op, "gradient", None))
        kind, attributes = type(op), dict(sorted(vars(op).items()))
        parts = [getattr(op, name) for name in getattr(op, "__props__", ())]
        # Elemwise holds its scalar operation, Truncated its base, a wrapper the user's function.
        parts += [value for value in attributes.values() if isinstance(value, Op)]
        code = [v for k, v in attributes.items() if callable(v) and _is_code(k, v)]
        if hasattr(op, "inner_outputs"):
            numbered = {variable: i for i, variable in enumerate(op.inner_inputs)}
            parts += [self.structure(list(op.inner_outputs), numbered), getattr(op, "info", None)]
        elif kind.__module__.split(".")[0] not in ("pymc", "pytensor") and not _is_custom(op):
            code += [kind, attributes]
        if _is_custom(op):
            parts += [logprob_rules.dispatch(kind), logcdf_rules.dispatch(kind)]
        self.found_code |= bool(code)
        return digest(kind.__name__, self.reach(parts), self.reach(code))


def _is_custom(op: Any) -> bool:
    """A distribution whose density is the user's function."""
    return type(op).__name__.startswith("CustomDist")


def _is_code(name: str, value: Any) -> bool:
    """Whether a library operation's attribute is a function that it was given to call."""
    return name.endswith("__fn") or (isinstance(value, FunctionType) and "epydoc" not in name)
