"""Flax NNX modules, the one training loop, and fitted models."""
