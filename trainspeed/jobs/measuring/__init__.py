"""Measuring one case: its plan, its sessions, its samples, and the run that they make."""
