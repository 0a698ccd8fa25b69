"""HTTP: connections, routing, and the control routes."""
