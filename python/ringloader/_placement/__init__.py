"""Pins batches, and moves them to a device."""
