"""The `loraplex` command: writes model repositories and runs Triton on them."""
