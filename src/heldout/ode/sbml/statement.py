"""A model as its author stated it, in display names and the notation of Antimony."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import PurePath
from typing import NamedTuple

import libsbml

from heldout.ode.sbml.components import Components, StatedEvent, stated_value
from heldout.ode.symbols import Statement

_ID = re.compile(r"(?<![\w.])[A-Za-z_]\w*(?:\.\w+)?")
_LONGEST = 1000  # characters of one formula
_LONGEST_NAME = 20  # characters; a longer display name is a description, and hides the formula
_IMPLICIT = ("default_compartment",)
_STATES = ("species", "state")


class Origin(NamedTuple):
    """A file's name without its folder, and the SHA-256 of its content."""

    name: str
    digest: str

    @classmethod
    def of(cls, path: str | PathLike[str], content: bytes) -> "Origin":
        return cls(PurePath(path).name, hashlib.sha256(content).hexdigest())


def statement(model: Components, origin: Origin) -> Statement:
    """``model`` is linked. States that start at 0 get no value."""
    words, values = _Words(model), {}
    for name, element in model.elements.items():
        if name in _IMPLICIT or name in model.reactions or name in model.assignment_rules:
            continue
        formula, number = model.initial_assignments.get(name), stated_value(element)
        if formula is not None:
            values[name] = words.formula(formula)
        elif number is not None and (number or model.symbols.entries[name].kind not in _STATES):
            values[name] = f"{number:.6g}{_unit(model, name)}"
    return Statement(*origin, tuple(words.equations()), values, words.described)


def _unit(model: Components, name: str) -> str:
    """A species may state an amount where its symbol is a concentration, or the reverse."""
    entry, species = model.symbols.entries[name], model.species.get(name)
    if species is not None and (home := species.getCompartment()) not in _IMPLICIT:
        per_volume = model.compartment_of(name) is not None
        if species.isSetInitialAmount() == per_volume:
            return f" {'/' if per_volume else '*'} {model.symbols.label(home)}"
    return f" {entry.unit}" if entry.unit and entry.unit.explicit else ""


class _Words:
    def __init__(self, model: Components) -> None:
        self.model = model
        symbols = model.symbols
        self.described = {
            id_: label
            for id_ in model.elements
            if len(label := symbols.label(id_)) > max(_LONGEST_NAME, len(id_))
        }
        self.names = {
            i: i if i in self.described else symbols.in_formula(i) for i in model.elements
        }

    def formula(self, tree: libsbml.ASTNode, local: Mapping[str, str] = {}) -> str:
        def name(match: re.Match[str]) -> str:
            return self.names.get(local.get(match[0], match[0]), match[0])

        text = _ID.sub(name, libsbml.formulaToL3String(tree) or "")
        return text if len(text) <= _LONGEST else f"{text[:_LONGEST]} …"

    def equations(self) -> Iterator[str]:
        model = self.model
        for name, tree in model.rate_rules.items():
            yield f"{self.names[name]}' = {self.formula(tree)}"
        for name in model.reactions:
            rate = self.formula(*model.laws[name]) if name in model.laws else "no rate law"
            # Antimony numbers unnamed reactions, so one more would rename all that follow.
            head = "" if re.fullmatch(r"_J\d+", name) else f"{self.names[name]}: "
            yield f"{head}{self._scheme(name)}; {rate}"
        for name, tree in model.assignment_rules.items():
            yield f"{self.names[name]} := {self.formula(tree)}"
        yield from map(self._event, model.events)
        for name, function in model.functions.items():
            if function.getBody() is not None:
                arguments = map(function.getArgument, range(function.getNumArguments()))
                head = f"{name}({', '.join(map(self.formula, arguments))})"
                yield f"{head} := {self.formula(function.getBody())}"

    def _scheme(self, reaction: str) -> str:
        sides: dict[int, list[str]] = {-1: [], 1: []}
        for _, reference, sign in self.model.changes_by(reaction):
            species, number = reference.getSpecies(), stated_value(reference)
            factor = "" if number == 1 else f"{number:g} "
            if reference.isSetStoichiometryMath():
                factor = f"({self.formula(reference.getStoichiometryMath().getMath())}) "
            elif reference.getId() in self.names:
                factor = f"{self.names[reference.getId()]} "
            held = "" if species in self.model.changes else "$"
            sides[sign].append(f"{factor}{held}{self.names[species]}")
        return " -> ".join(" + ".join(side) for side in sides.values()).strip()

    def _event(self, event: StatedEvent) -> str:
        element = event.element
        when = f"({self.formula(element.getTrigger().getMath())})"
        if element.isSetDelay() and element.getDelay().isSetMath():
            when = f"{self.formula(element.getDelay().getMath())} after {when}"
        changes = (f"{self.names[n]} = {self.formula(f)}" for n, f in event.assignments.items())
        return f"at {when}: {', '.join(changes)}"
