"""What is allocated on each node and charged to each queue."""
