"""Questions about fitted models: evaluation, audits, interventions, sweeps and comparisons."""
