"""The model-independent half of the solver, compiled once by Numba. It calls kernels by pointer."""
