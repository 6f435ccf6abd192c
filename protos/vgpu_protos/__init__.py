"""The kubelet's contracts: device plugins, PodResources, DRA and plugin registration."""
