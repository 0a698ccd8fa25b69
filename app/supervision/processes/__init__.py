"""Starts, watches and replaces the child processes."""
