"""The scheduler for pods that ask for GPU slices."""
