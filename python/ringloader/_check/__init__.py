"""`ringloader check`: whether ringloader works on this machine, as text for a bug report."""
