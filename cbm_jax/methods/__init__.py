"""One file a method, with its settings: from a store to concept scores. The rest is shared."""

from cbm_jax.methods import random_layer, vlg
from cbm_jax.methods.base import Method

METHODS = {
    "vlg-cbm": Method(vlg.VlgSettings, vlg.fit, needs_labels=True),
    "random": Method(random_layer.RandomSettings, random_layer.fit, needs_labels=False),
}
