"""A mechanism and its noise as a PyMC model, a sampler and batched evaluators."""
