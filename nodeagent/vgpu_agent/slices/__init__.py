"""What a container is granted, and how that reaches it. Nothing here knows the kubelet's APIs."""
