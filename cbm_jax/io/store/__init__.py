"""Entries on disk: what pretrained models computed from the images, and imported arrays."""
