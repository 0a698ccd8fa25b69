"""What the tasks for speech share: recordings to samples and back, and where someone speaks."""
