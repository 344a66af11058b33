"""Densities, integrals, residuals and comparisons: arrays in, arrays out, no PyMC."""
