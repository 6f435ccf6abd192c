"""What NVML says about the GPUs, and what that means for their health."""
