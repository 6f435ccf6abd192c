"""`vgpu doctor --probe`: a real slice pod on one node, and what it saw there."""
