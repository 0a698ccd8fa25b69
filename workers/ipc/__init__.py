"""All that the processes share: messages, the plain data in them, arenas, pipes, logs and heap."""
