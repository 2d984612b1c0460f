"""The only place that runs PyTorch models: they fill a store, once.

`specs` and `stages` import without PyTorch, so finished stages are recognised where it is absent.
"""
