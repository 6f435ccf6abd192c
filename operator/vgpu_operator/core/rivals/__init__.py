"""Shares a node's CPU, RAM, pod count and host ports with the pods of other schedulers."""
