"""Runs as text, tables, charts and a site."""
