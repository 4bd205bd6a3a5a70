"""Topics, their settings, and producer ids."""
