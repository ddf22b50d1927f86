"""`watch --fast`: changes that are tried on a script from outside, while it trains. `ladder.py` leads."""
