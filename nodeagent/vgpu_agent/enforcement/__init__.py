"""Holds containers to their slices."""
