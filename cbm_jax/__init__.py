"""Concept bottleneck models in JAX, on a fast, certified elastic-net path solver.

    import cbm_jax as cbm

    train = cbm.ConceptData(labels=y, features=X, concept_labels=C, concepts=names)
    model = cbm.fit(train, "vlg-cbm")
    cbm.evaluate(model, test).accuracy

The public interface is the names in `__all__`, `cbm_jax.sklearn` and the `cbm` command.
`__init__.pyi` lists the names. Each is imported on first use, so that the command line starts
without JAX.
"""

import lazy_loader

__version__ = "0.3.2"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
