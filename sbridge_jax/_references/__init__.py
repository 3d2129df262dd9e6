"""One process a file: the kernel that joins two snapshots, and the law of a path between two points."""
