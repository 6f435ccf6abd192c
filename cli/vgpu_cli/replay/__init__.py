"""`vgpu replay`: a trace of pods, through the planner, without a cluster."""
