"""Summaries, advice and code for people to read."""
