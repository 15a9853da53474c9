"""A grid of settings, run over several seeds."""
