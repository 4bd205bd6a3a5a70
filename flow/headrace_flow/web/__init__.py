"""`headrace flow serve`: the API, and the page that uses it."""
