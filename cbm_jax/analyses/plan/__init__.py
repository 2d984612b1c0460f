"""Will a job fit on an accelerator, and how long must it take? `docs/plan.md` has the model."""
