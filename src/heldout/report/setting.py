"""What was asked, what the holdouts changed, and which data were used."""

import numpy as np
import pandas as pd

from heldout import views
from heldout.display import count, number
from heldout.report.blocks import Block, Bullets, Facts, Heading, Text, table
from heldout.stages import Assessment
from heldout.study.challenge_text import changes, constants
from heldout.tables.columns import in_natural_order, label, listing

_MOST_NAMES = 250


def plan(result: Assessment) -> list[Block]:
    frozen = result.forecast.plan
    how = "fitted to the calibration rows alone" if result.study.fitted.any() else "left unfitted"
    found: list[Block] = [
        Text(
            f"Each mechanism was {how}, and frozen before it "
            "forecast the held-out rows. The plan below was fixed with that fit. Its fingerprint, "
            f"{frozen.fingerprint[:16]}, changes with any prior, constant, split or criterion."
        )
    ]
    if not result.study.question:
        found.append(Text("The plan states no question.", "note"))
    spelt = {result.study.primary: result.study.primary.replace("_", " ")}
    lines = [line for section in frozen.study.values() for line in section]
    found.append(Facts([(name, spelt.get(text, text)) for name, text in lines]))
    return found


def challenges(result: Assessment) -> list[Block]:
    found: list[Block] = []
    for holdout, about in result.study.challenges.items():
        found.append(Heading(f"{holdout}: {about['challenge'].replace('_', ' ')}"))
        # The table gives what changed and what did not.
        said = [s for s in about["summary"] if s not in (*changes(about), *constants(about))]
        found.append(Text(" ".join([*said, about["scope"]])))
        rows: list[object] = [
            c | {"column": ", ".join([c["column"], *c["also"]])} for c in about["changed"]
        ]
        rows += [c | {"change": "much as in calibration"} for c in about["covered"]]
        rows += [
            c | {"calibration": c["value"], "held_out": c["value"], "change": "held constant"}
            for c in about["constant"]
        ]
        found += table(pd.DataFrame(rows), ["column", "calibration", "held_out", "change"], most=25)
        if about["challenge"] in ("new_individuals", "new_context"):
            found += _balance(pd.DataFrame(about["balance"]))
    return found


def _mean_and_sd(mean: float, sd: float) -> str:
    """Beside its SD, the mean of a centred covariate is 0 and not its rounding error."""
    mean, sd = mean if abs(mean) > 1e-6 * sd else 0, sd if sd > 1e-9 * abs(mean) else 0
    return f"{number(mean)} ({number(sd)})"


def _balance(rows: pd.DataFrame) -> list[Block]:
    if rows.empty:
        return []
    for side in ("calibration", "held_out"):
        rows[side] = [
            _mean_and_sd(mean, sd) if pd.isna(level) else f"{mean:.1%}"
            for mean, sd, level in zip(rows[side], rows[f"{side}_sd"], rows["level"], strict=True)
        ]
    counted = f"Each {rows['counted'].iloc[0]}" if "counted" in rows else "Each row"
    size = rows["standardized_difference"].astype(float).abs().fillna(np.inf)
    return table(
        rows.loc[size.sort_values(ascending=False, kind="stable").index],
        ["column", "level", "calibration", "held_out", "standardized_difference"],
        f"How the covariates differ, as mean (SD) or share, the most first. {counted} counts once.",
        most=20,
    )


def data(result: Assessment) -> list[Block]:
    study = result.study
    counts = study.counts
    order = dict.fromkeys(["units", "rows", "observations", "censored", *counts])
    counts = counts[[name for name in order if counts[name].any()]].reset_index(names="part")
    found = table(
        counts,
        counts.columns,
        f"Units are told apart by {study.unit}. Calibration outcomes went into the fit, and "
        "held-out ones into the scores. Any other row was neither fitted nor scored.",
    )
    observables = result.tables["observables"].drop_duplicates(["holdout", "observable"])
    used = observables[["n_rows", "n_measured", "n_fold"]]
    binary = observables["threshold"].notna()
    used = used.assign(**{name: used[name].mask(binary) for name in ("n_measured", "n_fold")})
    if study.observable or (used.nunique(axis=1) > 1).any():
        found += table(
            observables.assign(**used),
            ["holdout", "observable", *used],
            "Log scores, z and coverage use every scored row. Errors of the prediction leave out "
            "censored rows, and fold errors also leave out outcomes that are not positive.",
            {"n_rows": "Rows scored"},
        )
    found.append(Bullets(list(study.notes)))
    units, members = study.inputs[study.unit], []
    scored = views.scored_holdouts(result)
    for part, rows in ({"calibration": study.calibration} | study.held_out).items():
        names = in_natural_order(map(label, units[rows].dropna().unique().sort_values()))
        many = len(names) > _MOST_NAMES
        listed = listing(names, 20 if many else _MOST_NAMES)
        words = f"{count(len(names), 'unit')}: {listed}." if names else "No unit."
        if many:
            words += " The exported table “members” lists them all."
        heading = part if part in ("calibration", *scored) else f"{part} (not scored)"
        members.append((heading, words))
    return [*found, Heading("Who was on each side"), Facts(members)]
