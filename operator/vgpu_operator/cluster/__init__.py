"""Connects the planner to a live API server."""
