"""The `vgpu` command."""
