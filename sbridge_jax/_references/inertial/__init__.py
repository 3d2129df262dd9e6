"""Processes with inertia, of which only positions are seen."""
