"""`headrace bench loader`: `Stream` beside the loaders that it would replace."""
