"""What each rival is made of, and how it differs from the others."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple, NotRequired, TypedDict

from heldout.model.source_code import Code
from heldout.tables.columns import listing
from heldout.tables.context import ModelAccount

type Lines = list[tuple[str, str]]

_FEW_RIVALS = 4
"""Among more, each is set against what most share: twenty knockouts have little in common."""
_SHORT_IN_A_PLAN = 10
_SAID_IN_WORDS = ("Variant", "Own noise")
_SUBJECT = re.compile(r" ~ | :?= |: ")


class PlannedMechanism(TypedDict):
    digest: str
    priors: dict[str, str]
    lines: Lines
    """Whatever else describes it."""
    column_units: NotRequired[dict[str, str]]
    outcome_units: NotRequired[dict[str, str]]
    """The units that are declared: of inputs by column, of outcomes by observable."""
    python: NotRequired[Code]
    models: NotRequired[list[ModelAccount]]
    """Format 1 has neither, and no fingerprint covers them."""


class Listing(NamedTuple):
    """Lines of one kind, such as equations."""

    kind: str
    lines: list[str]
    note: str = ""


type Rivals = Mapping[str, PlannedMechanism]


def description(own: PlannedMechanism) -> str:
    return own["python"]["description"] if "python" in own else ""


def _contents(own: PlannedMechanism) -> dict[str, list[str]]:
    every, python = own.get("models", []), own.get("python")
    models = [model for place, model in enumerate(every) if model not in every[:place]]
    fixed = [line for model in models for line in model["fixed"]]
    return {
        "Model": [f"{model['source']}, SHA-256 {model['digest']}" for model in models],
        "Equations": [line for model in models for line in model["equations"]],
        "Fixed values": [*fixed, *(python["constants"] if python else ())],
        "Symbols": [line for model in models for line in model.get("names", ())],
        "Priors": [f"{name} ~ {prior}" for name, prior in own["priors"].items()],
        "Code": python["code"] if python else [],
    }


def listings(rivals: Rivals, short: int) -> dict[str, list[Listing]]:
    """Each rival in full. A listing that is not ``short`` may refer to an earlier rival's."""
    whole: dict[str, list[tuple[str, list[str]]]] = {}
    found: dict[str, list[Listing]] = {name: [] for name in rivals}
    for name, own in rivals.items():
        for kind, lines in _contents(own).items():
            if not lines:
                continue
            earlier = whole.setdefault(kind, []) if len(lines) > short else []
            nearest = min(earlier, key=lambda e: len({*e[1]} ^ {*lines}), default=None)
            if nearest is None or len({*nearest[1]} ^ {*lines}) > len(lines) / 2:
                earlier.append((name, lines))
                found[name].append(Listing(kind, lines))
                continue
            theirs, ours = set(nearest[1]), set(lines)
            changes = [f"− {line}" for line in nearest[1] if line not in ours]
            changes += [f"+ {line}" for line in lines if line not in theirs]
            note = f'as in "{nearest[0]}"' + (", but for these lines" if changes else "")
            found[name].append(Listing(kind, changes, note))
    return found


def _traits(own: PlannedMechanism) -> dict[str, list[str]]:
    found = {kind: [text for key, text in own["lines"] if key == kind] for kind in _SAID_IN_WORDS}
    found |= _contents(own)
    del found["Symbols"]  # they come and go with the equations
    # Edited text has another digest, which says less than the equations do.
    found["Model"] = [model["source"] for model in own.get("models", [])]
    found["Code"] = [line.strip() for line in found["Code"] if not re.match(r"\s*(def |@)", line)]
    return {kind: list(dict.fromkeys(lines)) for kind, lines in found.items()}


def _subject(line: str) -> str:
    """What a line defines, so that a changed equation is not also reported as missing."""
    return _SUBJECT.split(line, maxsplit=1)[0]


def differences(rivals: Rivals) -> dict[str, list[Listing]]:
    """For each rival, what it has that is not common to them, and what is common that it lacks."""
    traits = {name: _traits(own) for name, own in rivals.items()}
    needed = len(rivals) if len(rivals) <= _FEW_RIVALS else len(rivals) // 2 + 1
    found: dict[str, list[Listing]] = {name: [] for name in rivals}
    for kind in next(iter(traits.values()), ()):
        counts = Counter(line for own in traits.values() for line in own[kind])
        for name, own in traits.items():
            if lines := [line for line in own[kind] if counts[line] < needed]:
                found[name].append(Listing(kind, lines))
            subjects = set(map(_subject, own[kind]))
            lacks = [x for x, n in counts.items() if n >= needed and _subject(x) not in subjects]
            if lacks and kind != "Code":
                found[name].append(Listing(f"Lacks the {kind.lower()}", lacks))
    return found


def likeness(rivals: Rivals) -> dict[str, str]:
    """For each rival whose `differences` do not tell the whole story, a sentence that says why."""
    found, shown = {}, differences(rivals)
    for name, own in rivals.items() if len(rivals) > 1 else ():
        others = [other for other in rivals if other != name]
        twins = [f'"{other}"' for other in others if rivals[other]["digest"] == own["digest"]]
        alike = [f'"{other}"' for other in others if shown[other] == shown[name]]
        if twins:
            found[name] = f"It is the same model as {listing(twins)}."
        elif "python" not in own:  # so little was kept that every rival would get a remark
            continue
        elif alike:
            found[name] = (
                f"It differs from {listing(alike)} in something that is not listed, such as an "
                "array or code whose source was not kept. A docstring can say what."
            )
        elif not shown[name]:
            most = "all" if len(rivals) <= _FEW_RIVALS else "most"
            found[name] = f"It has only what {most} of the rivals have."
    return found


def in_words(rivals: Rivals) -> list[tuple[str, Lines]]:
    """The plan's sections on its mechanisms: how they differ, and then each in full."""

    def text(own: Listing) -> str:
        if len(own.lines) == 1 and not own.note:
            return own.lines[0]
        return "\n".join([own.note, *own.lines])

    apart, alike, summary = differences(rivals), likeness(rivals), list[tuple[str, str]]()
    for name, found in apart.items():
        lines = [f"{own.kind}: {text(own)}".replace("\n", "\n  ") for own in found]
        if lines := lines + ([alike[name]] if name in alike else []):
            summary.append((f'"{name}"', "\n".join(["", *lines])))
    sections = [("How the mechanisms differ", summary)]
    for name, whole in listings(rivals, _SHORT_IN_A_PLAN).items():
        own = rivals[name]
        said = [("Description", description(own))] if description(own) else []
        said += own["priors"].items() or [("Parameters", "none")]
        said += [*own["lines"], *((e.kind, text(e)) for e in whole if e.kind != "Priors")]
        sections.append((f'Mechanism "{name}"', [*said, ("Fingerprint", own["digest"][:16])]))
    return sections
