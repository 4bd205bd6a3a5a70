"""`headrace doctor`: whether this host suits a broker with these settings."""
