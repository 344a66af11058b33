"""The record of which outcomes were scored under which plan. It needs no model and no PyMC."""

from heldout.store.record import DEFAULT_STORE, Record, StorePath, history

__all__ = ["DEFAULT_STORE", "Record", "StorePath", "history"]
