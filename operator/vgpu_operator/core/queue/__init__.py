"""Which requests wait, and which of them is tried next."""
