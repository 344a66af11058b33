"""What was compared: how the rivals differ, and then each in full."""

import re
from collections import Counter
from copy import deepcopy
from typing import TYPE_CHECKING

from heldout.checks import contrast
from heldout.checks.contrast import Listing, Rivals
from heldout.report.blocks import Block, Facts, Fold, Heading, Listings, Text

if TYPE_CHECKING:
    from heldout.stages import Assessment

_MOST_DIFFERENCES, _MOST_LINES, _LONGEST_BRIEF, _MOST_BRIEFS = 8, 300, 160, 8
_REPEATED = 60
"""A listing of up to so many lines is given whole for every rival."""
_ELSEWHERE = "Forecast elsewhere and not fitted here, so no part of the frozen plan."
_SCIENTIFIC = re.compile(r"(?<![\w.])\d(?:\.\d+)?e[-+]\d\d+(?!\w)")
_GENERATED_ID = re.compile(r"(mw[0-9a-f]{8})(?:_[0-9a-f]{4}){3}_[0-9a-f]{12}")  # SimBiology's


def _legible(result: "Assessment") -> Rivals:
    """The rivals with 8.33e-6 for 8.33333e-06, and generated ids cut. The plan has them whole."""
    rivals = deepcopy(result.forecast.plan.mechanisms)
    models = [model for own in rivals.values() for model in own.get("models", ())]
    fixed = [model["fixed"] for model in models]
    fixed += [own["python"]["constants"] for own in rivals.values() if "python" in own]

    def short(number: str, digits: int = 3) -> str:
        mantissa, exponent = f"{float(number):.{digits - 1}e}".split("e")
        return f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"

    # Rounding must not hide a difference.
    alike = Counter(map(short, {n for own in fixed for x in own for n in _SCIENTIFIC.findall(x)}))
    for lines in fixed:
        lines[:] = [
            _SCIENTIFIC.sub(lambda n: short(n[0], 3 if alike[short(n[0])] == 1 else 10), x)
            for x in lines
        ]
    for lines in (*fixed, *(model["equations"] for model in models)):
        lines[:] = [_GENERATED_ID.sub(r"\1…", line) for line in lines]
    return rivals


def _cut(found: list[Listing], most: int, rest: str) -> Listings:
    """A single line more takes no more room than saying so."""
    return Listings(
        [
            own._replace(lines=[*own.lines[:most], f"… and {len(own.lines) - most:,} more, {rest}"])
            if len(own.lines) > most + 1
            else own
            for own in found
        ]
    )


def blocks(result: "Assessment") -> list[Block]:
    rivals = _legible(result)
    differences, likeness = contrast.differences(rivals), contrast.likeness(rivals)
    whole, found = contrast.listings(rivals, _REPEATED), list[Block]()
    if len(rivals) > 1:
        words = "Under each name is what sets that mechanism apart from its rivals."
        found.append(Text(words, "note"))
    if not all("python" in own for own in rivals.values()):
        words = "This result was saved without its equations and code. Run it again to have them."
        found.append(Text(words, "note"))
    for name in result.tables["summary"]["mechanism"].unique():
        found.append(Heading(name))
        if (own := rivals.get(name)) is None:
            found.append(Text(_ELSEWHERE))
            continue
        found += [Text(each) for each in contrast.description(own).split("\n\n") if each]
        if differences[name]:
            found.append(_cut(differences[name], _MOST_DIFFERENCES, "listed in full below"))
        if name in likeness:
            found.append(Text(likeness[name], "note"))
        said = {line for each in differences[name] for line in each.lines}
        found.append(Facts([(key, text) for key, text in own["lines"] if text not in said]))
        if whole[name]:
            title = f"In full: {', '.join(each.kind.lower() for each in whole[name])}"
            found.append(Fold(title, [_cut(whole[name], _MOST_LINES, "in the plan's text")]))
    return found


def in_brief(result: "Assessment") -> list[Block]:
    """A line for each rival: its description, or else the plainest way in which it differs."""
    rivals, pairs = _legible(result), []
    differences, likeness = contrast.differences(rivals), contrast.likeness(rivals)
    described = [contrast.description(own).partition("\n\n")[0] for own in rivals.values()]
    for name, words in list(zip(rivals, described, strict=True))[:_MOST_BRIEFS]:
        if not words or described.count(words) > 1:
            first = differences[name][:1]
            lines = [f"{own.kind}: {'; '.join(own.lines)}" for own in first]
            words = " ".join(lines) or likeness.get(name, "")
        if words:
            pairs.append(
                (name, words if len(words) <= _LONGEST_BRIEF else f"{words[:_LONGEST_BRIEF]}…")
            )
    if len(rivals) > _MOST_BRIEFS:
        pairs.append((f"{len(rivals) - _MOST_BRIEFS} more", "See the report or the plan."))
    return [Heading("What was compared"), Facts(pairs)] if pairs else []
