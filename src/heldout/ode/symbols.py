"""A model's symbols: their ids, the display names that stand for them, and their units."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from difflib import get_close_matches
from functools import cached_property
from typing import Literal, NamedTuple

from heldout.errors import DataError
from heldout.tables.columns import listing
from heldout.tables.context import DeclaredUnit

type SymbolKind = Literal[
    "species", "compartment", "parameter", "state", "rule", "reaction", "event"
]

_PART = r"(?:\[(?:[^\[\]]|\[[^\[\]]*\])*\]|[^\W\d]\w*+)"
_NAME = rf"(?P<name>{_PART}(?:\.{_PART})?+)(?P<call>\s*\()?"
_NUMBER = r"\d+\.?\d*(?:[eE][-+]?\d+)?"
_STAND_IN = re.compile(r"heldout\d+_")


class SymbolEntry(NamedTuple):
    id: str
    name: str  # the id, where the model gives no other
    kind: SymbolKind
    scope: str | None = None  # a species' compartment, or a local parameter's reaction
    local_id: str | None = None  # a local parameter's id within its reaction
    unit: DeclaredUnit | None = None
    amount_unit: str | None = None  # of a dose into it


class Statement(NamedTuple):
    """A model in words: where it is from, its equations, and each stated value by id."""

    source: str = ""
    digest: str = ""
    equations: tuple[str, ...] = ()
    values: Mapping[str, str] = {}
    described: Mapping[str, str] = {}
    """By id, the display names that are too long for equations, which have the id instead."""


class SymbolTable:
    """An id always means its own symbol. Any other name must fit just one."""

    def __init__(self, entries: Iterable[SymbolEntry] = (), time_unit: str | None = None) -> None:
        self.entries = {entry.id: entry for entry in entries}
        self.time_unit = time_unit

    @cached_property
    def _spellings(self) -> tuple[dict[str, set[str]], dict[str, set[str]]]:
        """The ids by each way to write their names; and local parameters by their bare names."""
        full: dict[str, set[str]] = defaultdict(set)
        bare: dict[str, set[str]] = defaultdict(set)
        for entry in self.entries.values():
            own = _and_bracketed(entry.name, entry.local_id or entry.id)
            for name in own:
                (bare if entry.local_id else full)[name].add(entry.id)
            if entry.scope:
                for scope in _and_bracketed(entry.scope, self.entries[entry.scope].name):
                    for name in own:
                        full[f"{scope}.{name}"].add(entry.id)
        return dict(full), dict(bare)

    def matches(self, name: object, bare_locals: bool = True) -> list[str]:
        """The ids that `name` could stand for."""
        if not isinstance(name, str):
            return []
        plain = name[1:-1] if name.startswith("[") and name.endswith("]") else name
        if plain in self.entries:
            return [plain]
        full, bare = self._spellings
        return sorted((bare if bare_locals and name not in full else full).get(name, []))

    def resolve(self, name: object, prefer: Collection[str] = ()) -> str:
        """The id that `name` stands for. Of several, only those to `prefer` count, if any are."""
        found = self.matches(name)
        found = [each for each in found if each in prefer] or found
        if not found:
            raise self.unknown(name)
        if len(found) > 1:
            raise DataError(
                f"The model has {len(found)} symbols called {name!r}.\n"
                f"Say which: {listing(sorted(map(self.label, found)), 12)}."
            )
        return found[0]

    def label(self, id_: str) -> str:
        """The plainest name that means this symbol and no other."""
        entry = self.entries.get(id_)
        if entry is None:
            return id_
        names = [entry.name]
        if entry.scope:
            names.append(f"{self.entries[entry.scope].name}.{entry.name}")
        return next((name for name in names if self.matches(name) == [id_]), id_)

    def in_formula(self, id_: str) -> str:
        """Its `label`, in brackets if a formula needs them."""
        name = self.label(id_)
        return name if name.replace(".", "_").isidentifier() else f"[{name}]"

    def labels(self, ids: Iterable[str], most: int = 20) -> str:
        return listing(map(self.label, ids), most)

    def near(self, name: object, among: Iterable[str] | None = None) -> list[str]:
        """The symbols whose names or ids are most like `name`, each in that spelling."""
        known = defaultdict(list)
        for id_ in self.entries if among is None else among:
            label = self.label(id_)
            for spelling, offer in ((self.entries[id_].name, label), (label, label), (id_, id_)):
                known[spelling.casefold()].append(offer)
        typed = str(name).casefold()[:200]
        close = get_close_matches(typed, known, n=3)
        # A long display name is often remembered by one of its words.
        close += [each for each in known if re.search(rf"\b{re.escape(typed)}\b", each)][:5]
        return list(dict.fromkeys(label for spelling in close for label in known[spelling]))[:5]

    def hint(self, name: object, among: Collection[str] | None = None) -> str:
        """A sentence that offers the near matches, or else what there is."""
        if close := self.near(name, among):
            return f"Did you mean {' or '.join(close)}?"
        return f"Use one of {self.labels(self.entries if among is None else among)}."

    def unknown(self, name: object) -> DataError:
        return DataError(f"The model has no symbol {name!r}.\n{self.hint(name)}")


def _and_bracketed(*names: str) -> set[str]:
    return {*names, *(f"[{name}]" for name in names)}


class StandIns:
    """Text in which plain identifiers stand in for names that a parser would misread.

    A name is a word, any text in square brackets, or two of those joined by a dot. Each one that
    is `wanted` is replaced, outside the parts that match `skip`. `names` has what was written.
    """

    def __init__(self, text: str, wanted: Callable[[str], object], skip: str = r"(?!)") -> None:
        stand_ins: dict[str, str] = {}

        def replace(match: re.Match[str]) -> str:
            if not match["name"] or match["call"] or not wanted(match["name"]):
                return match[0]
            return stand_ins.setdefault(match["name"], f"heldout{len(stand_ins)}_")

        self.text = re.sub(f"{skip}|{_NUMBER}|{_NAME}", replace, text)
        self.names = {stand_in: name for name, stand_in in stand_ins.items()}

    def restored(self, text: str) -> str:
        return _STAND_IN.sub(lambda match: self.names.get(match[0], match[0]), text)
