"""Saved bridges and fits. The format is documented in docs/saving.md, and is a promise."""
