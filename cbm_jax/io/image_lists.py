"""The name under which `runs/` finds `lists_images`."""

from cbm_jax.io.image_tables import lists_images as lists_images
