"""Small datasets for trying the library."""

from ._counties import Counties, us_counties
from ._provinces import Provinces, canadian_migration
from ._storms import Storms, atlantic_storms
from ._suburbs import two_suburbs

__all__ = [
    "Counties",
    "Provinces",
    "Storms",
    "atlantic_storms",
    "canadian_migration",
    "two_suburbs",
    "us_counties",
]
