"""The family of models that have a concept layer, and a sparse head for each NEC."""
