"""Reads the cluster, and passes what happens there to the planner."""
