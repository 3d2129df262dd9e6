"""How to apply one kernel fast. Nothing here knows about snapshots, time or solvers."""
