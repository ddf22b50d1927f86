"""Changes to a PyTorch model that keep its maths and its `state_dict`. They also work in one's own training."""
