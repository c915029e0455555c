"""Distributions fitted to a posterior."""
