"""Targets, and the supports of their parameters."""
