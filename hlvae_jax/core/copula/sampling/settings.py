"""The settings of the sampler."""

from dataclasses import dataclass
from typing import NamedTuple


class Dynamics(NamedTuple):
    """The settings of a Langevin step.

    Attributes
    ----------
    step_size
        In posterior standard deviations. It is stable for up to 13 times the estimated curvature.
    momentum_decay
        A higher one would explore weakly identified directions faster, but most of the chain's heat
        would then come from the minibatches' noise, which does not reach all directions.
    thermostat_rate
        The rate at which a coordinate's friction rises while its momentum has a variance above 1.
    max_kick
        The limit on each entry of a whitened gradient. It is not reached at equilibrium, and keeps
        a minibatch that holds all subjects of a rare group from destabilizing a chain.
    """

    step_size: float = 0.55
    momentum_decay: float = 0.88
    thermostat_rate: float = 0.004
    max_kick: float = 6.0


@dataclass(frozen=True)
class Settings:
    """The settings of the copula model's sampler. A step reads one minibatch.

    Attributes
    ----------
    max_steps
        The limit on the steps of each chain. A lower one also shortens the warm-up.
    chain_count
        The number of independent chains.
    dynamics
        The settings of a step.
    chain_steps
        The steps of each chain before the first check of convergence. They grow by a quarter
        after each failed check. The first fifth is discarded.
    adam_steps, adam_learning_rate, weights_learning_rate
        The search for the mode. The weights' rate is in posterior standard deviations.
    initial_batches
        The number of minibatches on which that search starts.
    newton_step_size, trust_radius
        The weights also take Newton steps. A full one would overshoot, as it treats the latents as
        independent. Far from the mode it could be unbounded, so its norm is limited.
    adaptation_windows
        The steps of a pilot chain after each of which the metric is estimated again.
    drift_r_hat
        The last window is doubled and repeated while a split R-hat within it is above this. A
        straight line has 2.1.
    site_tolerance, max_site_sweeps
        Before a control variate is set, the sites are swept until a sweep moves no weight by more
        than this many posterior standard deviations, or up to this many times.
    max_step_multiplier
        A small table has cheap steps, and a posterior that is far from normal. It gets up to this
        many times as many steps.
    conditioning_draws, conditioning_batches, max_joint_weights
        The weights are redrawn given at least this many draws of the other parameters, whose effect
        on them is measured on this many minibatches. That costs the square of the number of weights
        for each row, so it is done only up to the third.
    max_draw_values, draw_count_range
        The number of values in the kept draws, and the limits on the number of draws.
    prediction_cells, max_prediction_draws
        A prediction averages over up to the second number of draws, and over fewer if its cells
        times its draws would exceed the first. On a large table the draws differ little.
    """

    max_steps: int = 5_000
    chain_count: int = 4
    dynamics: Dynamics = Dynamics()  # noqa: RUF009
    chain_steps: int = 160
    adam_steps: int = 96
    adam_learning_rate: float = 0.12
    weights_learning_rate: float = 0.3
    initial_batches: int = 8
    newton_step_size: float = 0.6
    trust_radius: float = 0.7
    adaptation_windows: tuple[int, ...] = (32, 32, 64)
    drift_r_hat: float = 1.8
    site_tolerance: float = 0.1
    max_site_sweeps: int = 12
    max_step_multiplier: int = 3
    conditioning_draws: int = 32
    conditioning_batches: int = 8
    max_joint_weights: int = 4096
    max_draw_values: int = 2**21
    draw_count_range: tuple[int, int] = (64, 1024)
    prediction_cells: int = 200_000
    max_prediction_draws: int = 16
