"""`headrace user`: editing users and ACLs, through a broker or in its stopped data folder."""
