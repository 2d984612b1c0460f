"""The elastic net for a linear head: one solve, the path, exact NEC and cross-validation.

`docs/solver.md` describes the method. The files, from the bottom up:

- `losses`, `penalty`, `solution`: the objective and its certificate.
- `inputs`, `training_set`, `head`: what users hand over, and what they get back.
- `working_set`, `step`: the parts of a round.
- `device_rounds` runs a round as one compiled call on `device_rows`. `host_rounds` drives one step
  by step, on `xla_passes` or the kernels in `native/`.
- `problem` runs rounds until the certificate holds; `pure` does that inside `jit`.
- `path`, `nec`, `cross_validation`: which λ to solve at. `history` keeps what a search has solved.
"""
