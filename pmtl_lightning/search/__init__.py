"""Similar products: an index of a catalog, and queries by photo, title or id."""
