"""What `stats()`, `profile()` and `compare()` are made of."""
