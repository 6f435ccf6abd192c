"""Finds the node and the GPUs for each pod of a request, or the reason why there are none."""
