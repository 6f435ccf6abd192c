"""What the API server says about this node, and what the agent advertises there."""
