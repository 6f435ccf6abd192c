"""The fields of Kubernetes' objects that we read, and its rules for them."""
