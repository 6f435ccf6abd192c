"""Simulated GPUs, offered through the functions of pynvml."""
