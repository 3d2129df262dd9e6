"""What users hand over, and what can be wrong with it."""
