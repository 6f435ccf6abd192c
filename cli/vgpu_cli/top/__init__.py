"""`vgpu top`: what pods have booked, against what they use."""
