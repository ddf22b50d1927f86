"""Run files, the database, and what goes into them."""
