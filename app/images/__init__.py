"""An image file to the pixels that a model takes. It knows no task or request."""
