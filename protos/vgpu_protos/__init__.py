"""The kubelet's device-plugin and PodResources contracts."""
