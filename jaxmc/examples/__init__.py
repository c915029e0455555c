"""Worked examples. Run one with `python -m jaxmc.examples.<name>`."""
