"""What every write to the API server goes through: the Lease, the rate limit and retries."""
