"""Positions in an epoch, and the state that stores them."""
