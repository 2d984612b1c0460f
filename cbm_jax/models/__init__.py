"""Fitted models: the `Model` interface in `model.py`, and a folder for each family of them."""
