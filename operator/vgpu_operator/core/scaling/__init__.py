"""Works out which nodes an autoscaler should add, and which it may remove."""
