"""Tables as people save them."""

import os

import pandas as pd


def read_table(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Read a table file."""
    return pd.read_csv(path, na_values=["."], float_precision="round_trip")
