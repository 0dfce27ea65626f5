"""What a worker does for a torch DataLoader."""
