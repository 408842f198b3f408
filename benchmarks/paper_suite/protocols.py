"""The sizes at which the paper's experiments are run."""

from typing import NamedTuple

from hlvae_jax.datasets.digits import VARIANTS

MISSING_PERCENTS = (10, 20, 30, 40, 50)


class ExperimentSize(NamedTuple):
    """`split` holds the numbers of training, validation and test subjects (or rows)."""

    split: tuple[int, int, int]
    epochs: int
    draws: int = 256  # latent samples for each predicted image


class Protocol(NamedTuple):
    """The size of each experiment, and the settings and number of seeds to run it with."""

    name: str
    run_count: int
    health: ExperimentSize
    temporal: ExperimentSize
    cohort: ExperimentSize  # its split is scaled down for a cohort of fewer subjects
    variants: tuple[str, ...] = VARIANTS
    missing_percents: tuple[int, ...] = MISSING_PERCENTS


FULL = Protocol(
    "full",
    run_count=5,
    health=ExperimentSize((1000, 200, 100), epochs=40, draws=64),
    temporal=ExperimentSize((4000, 400, 400), epochs=40, draws=64),
    cohort=ExperimentSize((387, 67, 91), epochs=300),
)
REDUCED = Protocol(
    "reduced",
    run_count=1,
    health=ExperimentSize((200, 10, 50), epochs=15, draws=16),
    temporal=ExperimentSize((2000, 100, 400), epochs=15, draws=16),
    cohort=ExperimentSize((387, 67, 91), epochs=100),
)
QUICK = Protocol(
    "quick",
    run_count=1,
    health=ExperimentSize((40, 5, 10), epochs=3, draws=4),
    temporal=ExperimentSize((500, 100, 100), epochs=3, draws=4),
    cohort=ExperimentSize((387, 67, 91), epochs=3),
    variants=("D4",),
    missing_percents=(20,),
)
