"""Processes that jump between states."""
