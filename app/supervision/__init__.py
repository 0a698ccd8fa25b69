"""The parent process: starts the others, carries their messages, replaces them."""
