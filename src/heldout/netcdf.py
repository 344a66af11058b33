"""Tables as netCDF variables, and the netCDF files that hold forecasts, results and fits."""

import datetime as dt
import json
import os
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from decimal import Decimal
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd
import xarray as xr

from heldout import hdf5
from heldout.errors import DataError
from heldout.files import FilePath, Output, replace_file

FORMAT_VERSION = 2
"""Format 1 has no digest."""

_ILLEGAL = re.compile(r"[%/\x00-\x1f\x7f\ud800-\udfff]|^[ .]| \Z")
_UNSTORABLE_TEXT = re.compile(r"[\x00\ud800-\udfff]")
_INDEX = "%index"  # no label escapes to this
_PACKED_BYTES = range(2**14, 2**23)
"""Smaller arrays do not repay a chunk index. Draws shrink by a sixth, as only their exponents
repeat, and at 40 MB a second: on larger arrays that would be most of the time of a save."""


def _escape(text: str) -> str:
    return "".join(f"%{byte:02X}" for byte in text.encode("utf-8", "surrogatepass"))


def stored_dimension(name: str) -> str:
    """The name of a model's dim among the draws, where ``chain`` and ``draw`` are taken."""
    return f"{name}_" if name in ("chain", "draw") else name


def safe_name(label: str) -> str:
    """A legal node, variable or dimension name: ``CL/F`` becomes ``CL%2FF``."""
    return _ILLEGAL.sub(lambda match: _escape(match.group()), label) or "%"


def original_name(name: str) -> str:
    """The label that `safe_name` turned into ``name``."""
    return "" if name == "%" else unquote(name, errors="surrogatepass")


def to_json_value(value: Any) -> Any:
    """A cell or label as JSON data. Types that JSON lacks become ``[tag, payload]``."""
    if isinstance(value, np.datetime64):
        value = pd.Timestamp(value)
    elif isinstance(value, np.timedelta64):
        value = pd.Timedelta(value)
    elif isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if value is pd.NA or value is pd.NaT:
        return ["NA" if value is pd.NA else "NaT", None]
    if isinstance(value, dt.datetime):
        return ["datetime", value.isoformat()]
    if isinstance(value, dt.date | dt.time):
        return ["date" if isinstance(value, dt.date) else "time", value.isoformat()]
    if isinstance(value, dt.timedelta):
        return ["timedelta", pd.Timedelta(value).value]
    if isinstance(value, Decimal):
        return ["decimal", str(value)]
    if isinstance(value, pd.Interval):
        return ["interval", [to_json_value(value.left), to_json_value(value.right), value.closed]]
    if isinstance(value, pd.Period):
        return ["period", [value.ordinal, value.freqstr]]
    if isinstance(value, tuple | list):
        tag = "tuple" if isinstance(value, tuple) else "list"
        return [tag, [to_json_value(item) for item in value]]
    raise DataError(
        f"A cell of type {type(value).__name__} cannot be stored.\n"
        "Keep one number, text or date in each cell."
    )


_DECODERS: dict[str, Callable[[Any], object]] = {
    "NA": lambda _: pd.NA,
    "NaT": lambda _: pd.NaT,
    "datetime": pd.Timestamp,
    "date": dt.date.fromisoformat,
    "time": dt.time.fromisoformat,
    "timedelta": pd.Timedelta,
    "decimal": Decimal,
    "interval": lambda p: pd.Interval(from_json_value(p[0]), from_json_value(p[1]), p[2]),
    "period": lambda p: pd.Period(ordinal=p[0], freq=p[1]),
    "tuple": lambda items: tuple(map(from_json_value, items)),
    "list": lambda items: list(map(from_json_value, items)),
}


def from_json_value(data: Any) -> Any:
    """The inverse of `to_json_value`."""
    return _DECODERS[data[0]](data[1]) if isinstance(data, list) else data


def _objects(values: Iterable[Any]) -> np.ndarray:
    return np.fromiter(values, dtype=object)


def _encode(column: pd.Series | pd.Index) -> tuple[np.ndarray, dict[str, object]]:
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return np.asarray(pd.Categorical(column).codes, dtype="int32"), {
            "as": "codes",
            "categories": [to_json_value(label) for label in dtype.categories],
            "dtype": str(dtype.categories.dtype),
            "ordered": bool(dtype.ordered),
        }
    how: dict[str, object] = {"dtype": str(dtype)}
    if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
        return column.to_numpy(copy=True), how | {"as": "numbers"}
    if isinstance(dtype, np.dtype) and dtype.kind in "mM":
        return column.to_numpy(copy=True).view("int64"), how | {"as": "ticks"}
    cells = column.to_numpy(dtype=object)
    if not len(cells):
        return np.empty(0, dtype="int8"), how | {"as": "text"}
    if all(isinstance(cell, str) for cell in cells) and not _UNSTORABLE_TEXT.search("".join(cells)):
        return _objects(map(str, cells)), how | {"as": "text"}
    return _objects(json.dumps(to_json_value(cell)) for cell in cells), how | {"as": "json"}


def _restore(cells: np.ndarray, dtype: str) -> pd.Series:
    return pd.Series(cells, dtype=object).astype(pd.api.types.pandas_dtype(dtype))


def _decode(values: np.ndarray, how: dict[str, Any]) -> pd.Series:
    match how["as"]:
        case "codes":
            labels = _restore(_objects(map(from_json_value, how["categories"])), how["dtype"])
            categories = pd.Index(labels, dtype=labels.dtype)
            return pd.Series(pd.Categorical.from_codes(values, categories, how["ordered"]))
        case "numbers":
            return pd.Series(values.astype(how["dtype"]))
        case "ticks":
            return pd.Series(values.astype("int64").view(how["dtype"]))
        case "text":
            return _restore(values.astype(object), how["dtype"])
    return _restore(_objects(from_json_value(json.loads(cell)) for cell in values), how["dtype"])


def frame_to_dataset(frame: pd.DataFrame, dim: str) -> xr.Dataset:
    """One variable per column along ``dim``, with what `dataset_to_frame` needs to undo it."""
    variables: dict[str, tuple[str, np.ndarray, dict[str, str]]] = {}
    layout = []
    for position, label in enumerate(frame.columns):
        name = safe_name(str(label))
        # A variable named like its dimension would become an index.
        while name == dim or name in variables:
            name += "_"
        values, how = _encode(frame.iloc[:, position])
        variables[name] = (dim, values, {"stored_as": json.dumps(how)})
        layout.append([name, to_json_value(label)])
    if not frame.index.equals(pd.RangeIndex(len(frame))):
        values, how = _encode(frame.index.to_flat_index())
        how["names"] = [to_json_value(name) for name in frame.index.names]
        variables[_INDEX] = (dim, values, {"stored_as": json.dumps(how)})
    return xr.Dataset(variables, attrs={"columns": json.dumps(layout), "n_rows": len(frame)})


def dataset_to_frame(dataset: xr.Dataset | xr.DataTree) -> pd.DataFrame:
    """The table that `frame_to_dataset` stored."""

    def column(name: str) -> pd.Series:
        return _decode(np.asarray(dataset[name].values), json.loads(dataset[name].stored_as))

    layout = json.loads(dataset.attrs["columns"])
    columns = {name: column(name) for name, _ in layout}
    length = len(next(iter(columns.values()))) if columns else int(dataset.attrs["n_rows"])
    frame = pd.DataFrame(columns, index=pd.RangeIndex(length))
    if layout:
        frame.columns = pd.Index([from_json_value(label) for _, label in layout])
    if _INDEX in dataset:
        names = [from_json_value(n) for n in json.loads(dataset[_INDEX].stored_as)["names"]]
        labels = column(_INDEX)
        many = len(names) > 1
        frame.index = pd.MultiIndex.from_tuples(labels) if many else pd.Index(labels)
        frame.index.names = names
    return frame


def check_target(path: FilePath, kind: str) -> None:
    """Refuse a path that holds a forecast, or anything but an earlier file of this kind."""

    def recognises(file: Path) -> bool:
        found = _kind(file)
        if found == "forecast":
            # One that was made before the experiment cannot be made again after it.
            raise DataError(
                f"{path} holds a saved forecast, and heldout never replaces one.\n"
                "Give another name, or move that file away."
            )
        return found == kind

    Output("a saved result" if kind == "assessment" else f"a saved {kind}", recognises).check(path)


def _kind(file: Path) -> str | None:
    try:
        return hdf5.declared_kind(file) or read(file).attrs["heldout_kind"]
    except DataError:
        return None


def _is_saved(forecast: xr.DataTree, path: FilePath) -> bool:
    """Whether the file already has this plan and these numbers, as when a script is run again."""
    try:
        saved = read(path)
    except DataError:
        return False
    same = all(saved.attrs.get(name) == forecast.attrs[name] for name in ("heldout_kind", "plan"))
    return same and saved.equals(forecast)


def _compression(node: xr.DataTree) -> dict[Any, dict[str, object]]:
    return {
        name: {"zlib": True, "complevel": 1, "shuffle": True, "chunksizes": values.shape}
        for name, values in node.to_dataset(inherit=False).variables.items()
        if values.dtype.kind in "iuf" and values.nbytes in _PACKED_BYTES
    }


def write(tree: xr.DataTree, path: FilePath, kind: str) -> None:
    """Save ``tree`` as a netCDF file. A save that fails leaves any earlier file as it was."""
    tree = tree.copy()
    tree.attrs = {**tree.attrs, "heldout_kind": kind, "format_version": FORMAT_VERSION}
    if kind == "forecast" and _is_saved(tree, path):
        return
    if kind != "fit":  # the store names those, and a damaged one must give way
        check_target(path, kind)
    encoding = {node.path: _compression(node) for node in tree.subtree}
    # HDF5 does not recover from a failed write, so it only ever writes to memory.
    # With a Dask client open, xarray would ask the cluster for a lock on that memory.
    dask = sys.modules.get("dask")
    with dask.config.set(scheduler="threads") if dask else nullcontext():
        content = tree.to_netcdf(engine="h5netcdf", encoding=encoding)
    with content:  # else an error's traceback keeps the buffer exported
        replace_file(path, hdf5.with_digest(content, kind))


def read(path: FilePath) -> xr.DataTree:
    """Load a file that `write` saved, wholly into memory."""
    file = Path(os.path.expanduser(path))
    if not os.path.isfile(file):
        raise DataError(f"There is no file at {path}.\nGive the path that was passed to save().")
    try:
        has_digest = hdf5.check(file)
        with xr.open_datatree(file, engine="h5netcdf") as opened:
            ours = "heldout_kind" in opened.attrs and "format_version" in opened.attrs
            version = int(opened.attrs["format_version"]) if ours else 0
            if 1 < version <= FORMAT_VERSION and not has_digest:
                raise ValueError("its digest is cut off, or another program has rewritten it")
            tree = opened.load() if ours and version <= FORMAT_VERSION else opened
    except (OSError, ValueError, KeyError, RuntimeError, TypeError, AttributeError) as error:
        raise DataError(
            f"{path} is damaged, or is not a netCDF file ({error}).\n"
            "Restore it from a copy, or run the study and save it again."
        ) from error
    if not ours:
        raise DataError(f"{path} was not saved by heldout.\nGive a file that save() wrote.")
    if version > FORMAT_VERSION:
        raise DataError(
            f"{path} has format version {version}, and this heldout reads up to {FORMAT_VERSION}.\n"
            "Upgrade heldout."
        )
    return tree
