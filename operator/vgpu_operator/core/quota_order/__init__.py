"""Orders the gangs whose pods a ResourceQuota keeps from being created."""
