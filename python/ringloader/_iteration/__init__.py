"""A loader's iterators, and what it keeps from one to the next."""
