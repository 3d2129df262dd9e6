"""Array arithmetic that keeps precision, memory and derivatives under control."""
