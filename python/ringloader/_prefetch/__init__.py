"""Loads the next epoch ahead, and drops what has gone out of date."""
