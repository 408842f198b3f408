"""The entry point of `python -m hlvae_jax.cli`."""

import sys

from hlvae_jax.cli import main

sys.exit(main())
