"""What a Python object is, for a fingerprint: its code, its state and what that code can reach.

This is for the parts of a model that are not a graph: wrapped functions and users' own Ops.
"""

import dis
import hashlib
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import pandas as pd

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_OURS = ("heldout", "pymc", "pytensor")


def digest(*parts: Any) -> str:
    """SHA-256 of strings, numbers, arrays, and lists of strings and numbers."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray) and part.dtype.kind in "biuf":
            # Adding zero makes -0.0 and 0.0 alike; the sign of a NaN depends on the processor.
            values = np.where(np.isnan(part), np.nan, part.astype("<f8") + 0.0)
            part = (part.shape, hashlib.sha256(values.tobytes()).hexdigest())
        elif isinstance(part, np.ndarray):
            part = part.tolist()
        state.update(repr(part).encode() + b"\0")
    return state.hexdigest()


@cache
def is_library(module: str | None) -> bool:
    """Whether a module is installed, and so known by name, or is the user's own to edit."""
    if (module or "").split(".")[0] in (*_OURS, *sys.builtin_module_names):
        return True
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return module != "__main__" and (file.startswith(_INSTALLED) or "site-packages" in file)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


class Reach:
    """Digests objects. ``special`` may answer for one, with a string, before this looks inside."""

    def __init__(self, special: Callable[[Any], str | None]) -> None:
        self._special = special
        self._done: dict[int, tuple[Any, str]] = {}

    def __call__(self, value: Any) -> str:
        if isinstance(value, np.ndarray) and value.dtype.kind != "O":
            mask = np.ma.getmask(value) if np.ma.isMaskedArray(value) else None
            return digest(np.asarray(value), value.dtype.kind == "b", mask)
        if isinstance(value, np.generic):
            return digest(value.item())
        if isinstance(value, str | bytes | int | float | complex | None):
            return digest(value)
        if id(value) not in self._done:
            # The object is kept, so that its id is not reused. The first entry ends any cycle.
            self._done[id(value)] = value, "itself"
            self._done[id(value)] = value, self._special(value) or digest(*self._parts(value))
        return self._done[id(value)][1]

    def _parts(self, value: Any) -> list[Any]:
        if type(value) in (tuple, list):
            return ["items", *map(self, value)]
        if isinstance(value, np.ndarray):
            return [value.shape, *map(self, value.flat)]
        if isinstance(value, set | frozenset):
            return ["set", *sorted(map(self, value))]
        if type(value) is dict:
            return ["dict", *map(self, value.items())]
        if isinstance(value, pd.DataFrame):
            return ["frame", *map(self, value.items())]
        if isinstance(value, pd.Series):
            return [self(value.to_numpy()), self(value.index.to_numpy())]
        if isinstance(value, CodeType):
            return self._code(value)
        if isinstance(value, ModuleType):
            return [value.__name__]
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, property):
            return [self(value.fget)]
        for wrapped in ("py_func", "__wrapped__"):  # Numba; caches and static methods
            if isinstance(getattr(value, wrapped, None), FunctionType):
                return [self(getattr(value, wrapped))]
        return [self(type(value)), self._state(value)]

    def _state(self, value: Any) -> str:
        """What pickling would keep. Something that cannot be pickled counts by its attributes."""
        if isinstance(value, np.ufunc):
            return value.__name__
        if isinstance(value, Mapping) and not hasattr(value, "__dict__"):
            return self(dict(value))
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:
            return self(getattr(value, "__dict__", None))
        if isinstance(reduced, str):
            return reduced
        return self([list(part) if isinstance(part, Iterator) else part for part in reduced[1:]])

    def _code(self, code: CodeType) -> list[Any]:
        """Instructions, without line numbers, docstrings or the names of local variables."""
        steps = [step for step in dis.get_instructions(code) if step.opname != "NOP"]
        named = {*dis.hasconst, *dis.hasname}
        return [
            (step.opname, self(step.argval) if step.opcode in named else step.arg) for step in steps
        ]

    def _function(self, function: FunctionType) -> list[Any]:
        reached: list[Any] = [function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # a cell may still be empty
                reached.append(cell.cell_contents)
        if is_library(function.__globals__.get("__name__")):
            return [function.__module__, function.__qualname__, self(reached)]
        codes = list(_codes(function.__code__))
        names = sorted({name for code in codes for name in code.co_names})
        steps = [step for code in codes for step in dis.get_instructions(code)]
        loaded = sorted({step.argval for step in steps if step.opname == "LOAD_GLOBAL"})
        reached += [function.__globals__.get(name) for name in loaded]
        modules = [item for item in reached if isinstance(item, ModuleType)]
        for module in modules:
            if not is_library(module.__name__):
                found = [vars(module)[name] for name in names if name in vars(module)]
                reached += found
                modules += [m for m in found if isinstance(m, ModuleType) and m not in modules]
        return [self(function.__code__), self(reached), self(vars(function))]

    def _class(self, kind: type) -> list[Any]:
        if is_library(kind.__module__):
            return [kind.__name__]
        members = {
            name: member
            for name, member in sorted(vars(kind).items())
            if isinstance(member, FunctionType) or not name.startswith(("__", "_abc"))
        }
        return [self(members), self(kind.__bases__)]
