"""Several methods on the same data over several seeds, with the tables and the plots of that."""
