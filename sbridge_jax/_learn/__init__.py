"""Losses, and parameters learned from data."""
