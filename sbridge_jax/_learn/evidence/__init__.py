"""What a fit learns from, and how far each kind of evidence can be trusted."""
