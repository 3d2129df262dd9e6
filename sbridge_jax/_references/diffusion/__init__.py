"""Processes with continuous paths and no inertia."""
