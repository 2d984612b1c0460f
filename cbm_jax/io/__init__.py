"""Users' files (images, tables, concept sets and arrays), and the store."""
