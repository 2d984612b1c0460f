"""What correcting concepts is worth: in which order, and as evidence or by overwriting."""
