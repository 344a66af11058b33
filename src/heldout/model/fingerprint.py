"""A digest of a model's graph and constants: a comment changes nothing, a prior does."""

import hashlib
from types import CodeType, FunctionType
from typing import Any

import numpy as np
from pytensor.compile import SharedVariable
from pytensor.graph import Constant
from pytensor.graph.traversal import toposort

from heldout.model.batched import Tensor
from heldout.model.graph import Graph


def digest(*parts: Any) -> str:
    """SHA-256 of strings, numbers and arrays."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray) and part.dtype.kind in "biuf":
            # Adding zero makes -0.0 and 0.0 alike.
            part = (part.shape, hashlib.sha256((part.astype("<f8") + 0.0).tobytes()).hexdigest())
        elif isinstance(part, np.ndarray):
            part = part.tolist()
        state.update(repr(part).encode() + b"\0")
    return state.hexdigest()


def graph_fingerprint(graph: Graph) -> str:
    """Covers the prediction, noise, priors, transforms and potentials, and the rows' inputs."""
    model = graph.model
    outputs = [*graph.outputs, *model.free_RVs, *model.potentials]
    parameters = [
        (p.name, p.shape, p.levels, type(model.rvs_to_transforms[p.rv]).__name__)
        for p in graph.parameters
    ]
    noise = [digest(noise.family, rows, list(arguments)) for noise, rows, arguments in graph.noise]
    names = {rv: rv.name for rv in model.free_RVs}
    return digest(_structure(outputs, names), parameters, noise)


def _structure(outputs: list[Tensor], names: dict[Tensor, Any]) -> str:
    seen: dict[Tensor, str] = {}

    def name(variable: Tensor) -> str:
        if variable in seen:
            return seen[variable]
        if isinstance(variable, Constant):
            return digest(variable.data)
        if isinstance(variable, SharedVariable):
            value = variable.get_value(borrow=True)
            return "rng" if isinstance(value, np.random.Generator) else digest(np.asarray(value))
        return digest(names.get(variable))

    for node in toposort(outputs):
        whole = digest(_operation(node.op), [name(v) for v in node.inputs])
        for i, output in enumerate(node.outputs):
            seen[output] = digest(whole, i, names.get(output))
    return digest([name(v) for v in outputs])


def _operation(op: Any) -> str:
    if isinstance(getattr(op, "fingerprint", None), str):
        return str(op.fingerprint)
    if hasattr(op, "inner_outputs"):
        inner = _structure(op.inner_outputs, {v: i for i, v in enumerate(op.inner_inputs)})
        return digest(type(op).__name__, inner, str(getattr(op, "info", "")))
    if hasattr(op, "core_op"):
        return digest("each", _operation(op.core_op))
    if hasattr(op, "scalar_op"):
        return digest(type(op).__name__, str(op.scalar_op), getattr(op, "axis", None))
    properties = [getattr(op, name) for name in getattr(op, "__props__", ())]
    own = type(op).__module__.split(".")[0] not in ("pymc", "pytensor")
    if own or any(isinstance(value, FunctionType) for value in vars(op).values()):
        # A user's own operation is its code and what that code can reach.
        properties += [type(op).perform, *(v for _, v in sorted(vars(op).items()))]
    return digest(type(op).__name__, [_value(value, 3) for value in properties])


def _value(value: Any, depth: int) -> Any:
    if isinstance(value, np.ndarray | np.generic | str | int | float | slice | None):
        return digest(value)
    if depth and isinstance(value, tuple | list):
        return [_value(item, depth - 1) for item in value]
    if depth and isinstance(value, dict):
        return [(str(key), _value(item, depth - 1)) for key, item in value.items()]
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [_value(c, 1) for c in value.co_consts]
    if depth and isinstance(value, FunctionType):
        reached = [cell.cell_contents for cell in value.__closure__ or ()]
        reached += [value.__globals__.get(name) for name in value.__code__.co_names]
        reached += value.__defaults__ or ()
        return _value(value.__code__, 1), [_value(item, depth - 1) for item in reached]
    return type(value).__name__
