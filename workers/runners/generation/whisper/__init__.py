"""Whisper as a runner: log-mel features in, tokens out."""
