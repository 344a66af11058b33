"""What the solver knows of the study whose mechanism is calling it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
import pandas as pd


class DeclaredUnit(NamedTuple):
    """`factor` times the unit `name`. It is `explicit` unless it is the whole model's default."""

    name: str
    factor: float
    explicit: bool

    def __str__(self) -> str:
        factor = f"{self.factor:.6g}"
        return self.name if factor == "1" else f"{factor} {self.name}"


class DeclaredOutput(NamedTuple):
    formula: str
    unit: DeclaredUnit


class ModelAccount(TypedDict):
    """An ODE model as one mechanism uses it."""

    source: str
    digest: str
    equations: list[str]
    fixed: list[str]
    """``name = value`` for each constant and initial value that neither fit nor table sets."""
    names: NotRequired[list[str]]
    """``id: display name`` where those lines have an id in place of a long name."""


@dataclass
class SolverRemarks:
    """What ODE models say of themselves while a mechanism is built, for the plan and the plots."""

    differences: list[str] = field(default_factory=list)
    """Of variants from their parents."""
    notes: list[str] = field(default_factory=list)
    column_units: dict[str, str] = field(default_factory=dict)
    outputs: dict[object, dict[str | None, DeclaredOutput]] = field(default_factory=dict)
    """Each prediction's bare symbols by observable, where None stands for all."""
    reductions: dict[Any, str] = field(default_factory=dict)
    """What each prediction takes over its virtual patients, if it has any."""
    models: list[ModelAccount] = field(default_factory=list)
    by_individual: dict[str, tuple[object, list[object]]] = field(default_factory=dict)
    """Each parameter that is a tensor over individuals, with those individuals."""


@dataclass(frozen=True, eq=False)
class StudyContext:
    """A mechanism sees only some rows, and they must mean what they mean in the whole table."""

    table: pd.DataFrame
    """The whole design."""
    live: np.ndarray
    """Its rows that are not commented out."""
    scored: np.ndarray
    """Its rows that have an outcome."""
    rows: np.ndarray
    """The positions of the rows that the mechanism was given."""
    unit: str
    observable: str | None
    columns: Mapping[str, str]
    """The column of each standard item that the study read."""
    ignore: tuple[str, ...]
    """Columns with no standard meaning, or none left, as a date that is now part of the time."""
    declared: frozenset[str]
    """Columns that the study has its own use for, such as the noise's."""
    has_events: bool
    """Whether the study has checked the table as one of events."""
    remarks: SolverRemarks = field(default_factory=SolverRemarks)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make this the `current_study` for the calls inside."""
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)


_CURRENT: ContextVar[StudyContext | None] = ContextVar("study", default=None)


def current_study() -> StudyContext | None:
    """The study whose mechanism is running in this thread, if any."""
    return _CURRENT.get()
