"""The multinomial elastic net: optax transformations, path, certificate and NEC.

`docs/solver.md` describes the method.
"""
