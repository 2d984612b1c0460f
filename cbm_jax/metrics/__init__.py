"""ANEC and the other measures, on arrays."""
