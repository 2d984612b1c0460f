"""Image sources, concept sets, array files, the store and run folders."""
