"""The PyTorch worker."""
