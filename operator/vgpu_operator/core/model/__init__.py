"""The values that the planner works with: pods, nodes, requests, allocations and reasons."""
