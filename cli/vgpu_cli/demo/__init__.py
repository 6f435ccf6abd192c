"""`vgpu demo`."""
