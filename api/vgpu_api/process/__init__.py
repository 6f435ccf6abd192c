"""What each of our long-running programs needs: tasks, event loops, probes and logs."""
