"""Diagnostics: arrays in, arrays out."""

from jaxmc.diagnostics.pareto import pareto_smooth

__all__ = ["pareto_smooth"]
