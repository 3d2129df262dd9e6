"""Small datasets for trying the library."""

from ._counties import Counties, us_counties
from ._suburbs import two_suburbs

__all__ = ["Counties", "two_suburbs", "us_counties"]
