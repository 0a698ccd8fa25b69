"""The ingress process, and the two transports by which requests reach it."""
