"""One module per rule. Each has `check`, which judges all nodes at once, and may have `prefer`."""
