"""The DRA driver: prepares the ResourceClaims that the operator has allocated on this node."""
