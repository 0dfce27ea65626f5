"""Starts, keeps and ends worker processes. It needs no torch."""
