"""Decides what runs where and when. No I/O and no clock: time is an argument."""
