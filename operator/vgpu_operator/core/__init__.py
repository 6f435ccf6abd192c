"""The planner: synchronous, deterministic and free of I/O."""
