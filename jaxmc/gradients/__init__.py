"""Derivatives through Markov chains. Nothing here is traced unless one is taken."""
