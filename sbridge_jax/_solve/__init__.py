"""From a user's arguments to a bridge."""
