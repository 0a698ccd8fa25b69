"""The tasks that take text or an image, beside transformers and Infinity."""
