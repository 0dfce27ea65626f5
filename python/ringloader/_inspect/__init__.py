"""Looks at a program's objects and surroundings, and changes nothing."""
