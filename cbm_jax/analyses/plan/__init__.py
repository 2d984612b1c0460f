"""Will a job fit on an accelerator, and how long must it take? `docs/scale.md` has the model."""
