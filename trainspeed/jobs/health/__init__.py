"""`doctor`: what will limit or disturb a run, and whether a card is as fast as its sheet."""
