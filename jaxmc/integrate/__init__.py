"""Ways to a posterior that need no chains."""
