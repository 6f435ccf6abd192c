"""Turns Kubernetes objects into the planner's types."""
