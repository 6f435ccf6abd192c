"""Keeps room for requests that cannot be bound yet."""
