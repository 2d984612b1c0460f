"""Questions that take more than one model: baselines and sweeps."""
