"""Studies that ship with heldout. `heldout example` copies one out to be edited."""
