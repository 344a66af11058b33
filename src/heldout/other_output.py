"""Ask the ODE model inside a mechanism for another expression than the mechanism does."""

import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from heldout.arrays import Tensor
from heldout.errors import DataError
from heldout.tables.columns import column_named, labels, numbers
from heldout.tables.context import current_study

type OutputText = str | Mapping[Any, str]


@dataclass
class _Question:
    output: OutputText
    since: float | str | None
    design: pd.DataFrame
    answers: list[tuple[pd.DataFrame, Tensor]] = field(default_factory=list)
    """The table and the result of each call whose model knows the output."""
    refusals: list[DataError] = field(default_factory=list)


_QUESTION: ContextVar[_Question | None] = ContextVar("question", default=None)


def answering[**P](predict: Callable[P, Any]) -> Callable[P, Any]:
    """`predict`, which also makes the same call for the output that `output_of` is after."""
    signature = inspect.signature(predict)

    @wraps(predict)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Any:
        result = predict(*args, **kwargs)
        if (question := _QUESTION.get()) is not None:
            call = signature.bind(*args, **kwargs)
            call.arguments["output"] = question.output
            try:
                if question.since is not None:
                    call.arguments.update(_window(question, call.arguments))
                answer = predict(*call.args, **call.kwargs)
            except DataError as error:  # another model of the mechanism may know the symbols
                question.refusals.append(error)
            else:
                question.answers.append((call.arguments["design"], answer))
        return result

    return wrapper


def _window(question: _Question, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that give a call the `since` of the table from which its own was made."""
    since, design, table = question.since, question.design, arguments["design"]
    study = current_study()
    if not (study and table.index.equals(design.index)):
        return {"since": since}
    ours = study.columns.get("time", "")
    theirs, factor = (arguments.get("columns") or {}).get("time", ours), 1.0
    if ours in design and theirs in table:
        factor = _time_factor(numbers(design[ours]), numbers(table[theirs]))
    if not isinstance(since, str):
        return {"since": factor * since if factor != 1 and isinstance(since, Real) else since}
    column = design[column_named(design, since, "since")]
    name = since if factor == 1 else f"{since} in the model's time"  # the model may read the other
    cells = column if factor == 1 else factor * numbers(column)
    return {"design": table.assign(**{name: cells}), "since": name}


def _time_factor(before: np.ndarray, after: np.ndarray) -> float:
    """A mechanism may convert hours to its model's minutes."""
    longest = np.argmax(np.nan_to_num(np.abs(before)))
    factor = after[longest] / before[longest] if before[longest] else 1.0
    if not np.allclose(after, factor * before, rtol=1e-12, atol=0, equal_nan=True):
        raise DataError(
            "since= has no clear meaning, as the mechanism changes the times by more than a "
            "factor.\nLeave it out, and pass since= to predict inside the mechanism."
        )
    return float(factor)


def output_of(
    mechanism: Callable[[pd.DataFrame], Any],
    output: OutputText,
    design: pd.DataFrame,
    since: float | str | None,
) -> Tensor:
    """The expression at each row, from the mechanism's own call of `ODEModel.predict`."""
    from pytensor.graph.basic import equal_computations

    question = _Question(output, since, given := design.copy())
    token = _QUESTION.set(question)
    try:
        mechanism(design)
    finally:
        _QUESTION.reset(token)
    if question.refusals and not question.answers:
        raise question.refusals[0]
    found = [answer for table, answer in question.answers if _same_rows(table, given)]
    if not question.answers:
        problem = "calls no ODEModel.predict"
    elif not found:
        problem = "gives its ODE model other rows than the table's, or in another order"
    elif not all(equal_computations([found[0]], [other]) for other in found[1:]):
        problem = "solves its model several times, with different parameters or options"
    else:
        return found[0]
    raise DataError(
        f"output={output!r} cannot be had, since the mechanism {problem}.\n"
        "Leave out output=, to get what the mechanism returns."
    )


def _same_rows(table: pd.DataFrame, design: pd.DataFrame) -> bool:
    """A mechanism may add or convert columns. One with the same cells in other rows was sorted."""
    if not table.index.equals(design.index):
        return False
    for name in design.columns.intersection(table.columns):
        before, after = labels(design[name]).tolist(), labels(table[name]).tolist()
        if before != after and sorted(before) == sorted(after):
            return False
    return True
