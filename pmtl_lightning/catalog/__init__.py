"""Tables of products: reading, checking and splitting them."""
