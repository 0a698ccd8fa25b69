"""What the tasks that take pictures share: from a file to the pixels that a model takes."""
