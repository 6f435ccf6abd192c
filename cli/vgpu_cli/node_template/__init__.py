"""What an autoscaler must be told about a kind of node."""
