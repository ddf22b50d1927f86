"""Drives workers. Nothing here imports a framework."""
