"""`headrace verify`: finding and repairing the damage in a stopped broker's data folder."""
