"""The ingress process: connections, routing, and the control routes."""
