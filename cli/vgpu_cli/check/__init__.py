"""`vgpu check`: from files to objects, and from objects to the pods that they would make."""
