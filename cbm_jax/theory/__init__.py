"""The error of a random concept layer, on arrays."""
