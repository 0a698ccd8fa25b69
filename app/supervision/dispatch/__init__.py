"""Carries jobs and turns between the pipes and the scheduler core."""
