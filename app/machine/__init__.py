"""The cores and GPUs that this process may use, and how workers share them."""
