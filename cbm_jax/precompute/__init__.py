"""The only place that runs PyTorch models: they fill a store, once.

`stages` imports without PyTorch, so finished stages are recognised where it is absent.
"""
