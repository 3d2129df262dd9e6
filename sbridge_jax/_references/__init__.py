"""Each process poses the system that joins its snapshots, and gives the law of a path between them."""
