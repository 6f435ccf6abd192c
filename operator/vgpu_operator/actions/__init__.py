"""Carries out the planner's decisions."""
