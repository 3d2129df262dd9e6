"""Diffusion with any drift."""
