"""What the server counts, and the ways in which it shows it."""
