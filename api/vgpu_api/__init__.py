"""What the operator, the agent and the commands say to each other and to Kubernetes."""
