"""Pure estimators of tuning, from the moves of all chains together."""
