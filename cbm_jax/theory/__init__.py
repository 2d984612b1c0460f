"""How well a layer of random concepts imitates a linear classifier, on arrays.

`docs/audit.md` gives the formulas.
"""

from cbm_jax.theory.error import RandomCblError, concepts_needed, random_cbl_error
from cbm_jax.theory.inputs import feature_covariance, isotropic, power_law, spiked

__all__ = [
    "RandomCblError",
    "concepts_needed",
    "feature_covariance",
    "isotropic",
    "power_law",
    "random_cbl_error",
    "spiked",
]
