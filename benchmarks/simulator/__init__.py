"""A discrete-event simulator that drives the real scheduler core, beside a fixed window."""
