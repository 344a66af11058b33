"""The heading, format, unit and definition of every column that a report shows."""

from typing import NamedTuple


class Column(NamedTuple):
    heading: str
    kind: str = "label"
    """label, count, share, p, nats, precise or number: see `blocks.cell`."""
    unit: str = ""
    definition: str = ""


COLUMNS = {
    "mechanism": Column("Mechanism"),
    "holdout": Column("Holdout"),
    "log_score": Column("Log score", "nats"),
    "mcse": Column("MC error", "number"),
    "mean_z2": Column("Mean z²", "number"),
}
