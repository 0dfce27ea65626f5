"""How values, errors and handles cross between processes. It needs no torch."""
