"""Takes single GPUs out of service, and puts them back."""
