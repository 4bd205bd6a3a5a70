"""Topics, their settings and producer ids; and a cluster's members, placements and controller."""
