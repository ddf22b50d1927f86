"""The search for the fastest recipe."""
