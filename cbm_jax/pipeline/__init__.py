"""The config, the order of the stages, and what is already done."""
