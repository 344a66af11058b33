"""The first screen: what was found, how far it reaches, and whether the test was independent."""

from typing import TYPE_CHECKING

from heldout.report.blocks import Block, Heading, table

if TYPE_CHECKING:
    from heldout.stages import Assessment


def blocks(result: "Assessment") -> list[Block]:
    found: list[Block] = []
    for holdout, own in result.summary.groupby("holdout", sort=False):
        found.append(Heading(f"Holdout: {holdout}", own["status"].iloc[0]))
        own = own.sort_values("log_score", ascending=False)
        found += table(own, ["mechanism", "log_score", "mcse", "mean_z2"], keep=["log_score"])
    return found


def title(result: "Assessment") -> str:
    return f"Held-out assessment of {result.study.outcome}"
