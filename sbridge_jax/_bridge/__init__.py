"""`solve`, and everything that can be read from its result."""
