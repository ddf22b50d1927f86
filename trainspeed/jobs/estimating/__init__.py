"""Estimate a case on cards that are not here."""
