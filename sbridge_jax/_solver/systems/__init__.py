"""The equations that the loop solves: for a pair of snapshots, and for a chain."""
