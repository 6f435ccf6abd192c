"""The device plugin: which container the kubelet is admitting, and what it gets."""
