"""Random generators: their states, their seeds, and who draws from them."""
