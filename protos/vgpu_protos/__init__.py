"""The kubelet's contracts, and the fields of a ResourceClaim that the operator changes."""
