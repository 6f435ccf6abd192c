"""Reports the planner's state in conditions, events, statuses and metrics."""
