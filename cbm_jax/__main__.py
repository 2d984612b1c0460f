from cbm_jax.cli import main

main()
