"""Convergence diagnostics: arrays in, arrays out."""
