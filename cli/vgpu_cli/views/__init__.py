"""What `vgpu status` and `vgpu explain` show."""
