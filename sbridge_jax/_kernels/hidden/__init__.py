"""Kernels between states of which only the position is seen."""
