"""All that ringloader knows of each training framework."""
