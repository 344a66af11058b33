"""The errors heldout raises. Each message has a problem line and then a remedy line."""

from typing import Any


class HeldoutError(Exception):
    """Base of every error that heldout raises on purpose."""

    fit: Any = None
    """If sampling had begun, the fits that were finished."""


class DataError(HeldoutError):
    """A table, model file, declaration or mechanism that cannot be used as given."""


class LeakageError(HeldoutError):
    """Held-out information could reach a fit or a forecast."""


class ConvergenceError(HeldoutError):
    """Sampling missed the convergence test. ``fit`` keeps every mechanism's draws."""

    def __init__(self, message: str, fit: Any = None) -> None:
        super().__init__(message)
        self.fit = fit


class SolveError(HeldoutError):
    """An ODE model could not be solved for some individual."""
