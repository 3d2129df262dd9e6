"""Populations whose totals matter: soft snapshots, and births and deaths."""
