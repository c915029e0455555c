"""Drivers: start, warm up and run many chains."""
