"""A against B: the speed gate."""
