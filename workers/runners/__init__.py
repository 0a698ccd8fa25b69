"""What executes batches beyond `plain.py`: on fixed GPU buffers, or token by token."""
