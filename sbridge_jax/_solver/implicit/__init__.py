"""Derivatives through the fixed point."""
