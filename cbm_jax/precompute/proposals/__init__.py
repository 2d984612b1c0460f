"""Concept lists from a language model, and LF-CBM's filters for them.

Only `torch_models` imports PyTorch, so an endpoint can be asked where it is absent.
"""
