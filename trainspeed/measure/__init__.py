"""Kept for one import that `tune` prints; see `rewrites`."""
