"""Concept lists from a language model, and LF-CBM's filters for them.

Only `chat` and `sentences` import PyTorch, so an endpoint can be asked where it is absent.
"""
