"""The JAX worker."""
