"""`headrace bench cost`: the servers that a load needs, and their price. Read `model.py` first."""
