"""Text to tokens and back. It knows no model, task or request."""
