"""NumPyro models as targets. Only `Target.from_numpyro` imports this, and so NumPyro."""
