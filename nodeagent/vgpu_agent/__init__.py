"""The node agent: offers a node's GPUs to the kubelet and hands over slices."""
