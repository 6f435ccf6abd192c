"""Resizes of running pods."""
