"""From a user's wishes to a model that fits its devices."""
