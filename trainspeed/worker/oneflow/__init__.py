"""The OneFlow worker."""
