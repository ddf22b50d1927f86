"""What can be asked for, and what is decided from it."""
