"""Independent chains, which run on until they have converged or reached the step limit."""

from collections.abc import Iterator, Sequence
from itertools import batched, islice
from operator import itemgetter, methodcaller
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from hlvae_jax.core.backend import devices
from hlvae_jax.core.backend.random import create_numpy_rng
from hlvae_jax.core.copula import diagnostics
from hlvae_jax.core.copula.latent.posterior import Sites
from hlvae_jax.core.copula.sampling import langevin
from hlvae_jax.core.copula.sampling.position import Position
from hlvae_jax.core.copula.sampling.target import Target, fetch_finite, shuffle_batches
from hlvae_jax.core.copula.sampling.traces import CHUNK_DRAWS, Tracer, Traces

_MIN_STEPS = 20
_MIN_TRACE_LENGTH = 128
_GROWTH = 1.25  # of the chains, after a failed check
_DISCARDED_FRACTION = 1 / 5


class Draw(NamedTuple):
    """A chain's position, and its sites of the first minibatches, with a chain axis of length 1."""

    position: Position
    sites: list[Sites]


class Result(NamedTuple):
    """The result of `run_chains`."""

    draws: list[Draw]  # from all chains in turn, the latest first
    traces: Traces  # each of the shape (chains, draws, latents)
    losses: Float[np.ndarray, " steps"]  # averaged over the chains
    is_converged: bool


class _ChainGroup:
    """Chains that one call advances together. They read the same minibatch at each step."""

    def __init__(
        self,
        keys: PRNGKeyArray,
        target: Target,
        position: Position,
        tracer: Tracer,
        site_batch_count: int,
    ) -> None:
        self._batch_order = shuffle_batches(create_numpy_rng(keys[0]), len(target))
        self._keys = target.replicate_arrays(keys)
        self._target = target
        self._tracer = tracer
        self._site_batch_count = site_batch_count
        self._state = target.replicate_arrays(
            langevin.init(target.repeat_chain(position, len(keys)))
        )
        self._sites: dict[int, Sites] = {}
        self.losses = list[float]()
        self.traces: dict[int, Traces] = {}
        self.draws: dict[int, list[Draw]] = {}

    def discard_steps(self, trace_steps: range, draw_steps: range) -> None:
        """Keep only the traces and the draws of these steps."""
        self.traces = {step: value for step, value in self.traces.items() if step in trace_steps}
        self.draws = {step: value for step, value in self.draws.items() if step in draw_steps}

    def advance(self, metric: langevin.Metric, steps: Sequence[int], draw_steps: range) -> None:
        """Run to the last of `steps`, and record their traces, and the draws of `draw_steps`."""
        positions = []
        for step in steps:
            positions.append(self._run_until(step, metric))
            if step in draw_steps:
                self.draws[step] = list(self._split_draws(positions[-1]))
        stacked_positions = jax.tree.map(lambda *leaves: np.concatenate(leaves), *positions)
        traces = self._tracer.compute_traces(stacked_positions)
        for index, step in enumerate(steps):
            rows = slice(index * len(self._keys), (index + 1) * len(self._keys))
            self.traces[step] = {name: trace[rows] for name, trace in traces.items()}

    def _run_until(self, step: int, metric: langevin.Metric) -> Position:
        for batch_index in islice(self._batch_order, step - len(self.losses)):
            self._state, info = self._target.step_chains(
                self._keys, self._state, metric, self._sites, batch_index
            )
            self.losses.append(np.asarray(info.loss).mean())
        return fetch_finite(self._state.position)

    def _split_draws(self, position: Position) -> Iterator[Draw]:
        target = self._target
        sites = [
            self._sites.get(index) or target.repeat_chain(target.get_sites(index), len(self._keys))
            for index in range(self._site_batch_count)
        ]
        draws = jax.tree.map(np.asarray, Draw(position, sites))
        for chain in range(len(self._keys)):
            yield jax.tree.map(itemgetter(slice(chain, chain + 1)), draws)


def run_chains(
    key: PRNGKeyArray,
    target: Target,
    position: Position,
    metric: langevin.Metric,
    step_multiplier: float,
    draw_count: int,
    site_batch_count: int,
) -> Result:
    """Run the chains from `position`, and return `draw_count` evenly spaced draws.

    Each draw has the sites of the first `site_batch_count` minibatches.

    The chains are vmapped. On one CPU device, where a program of small arrays uses about one core,
    each has its own thread instead.
    """
    settings = target.settings
    keys = jax.random.split(key, settings.chain_count)
    group_size = 1 if devices.is_cpu_platform() and target.mesh is None else len(keys)
    tracer = Tracer(target.batches)
    groups = [
        _ChainGroup(keys[start : start + group_size], target, position, tracer, site_batch_count)
        for start in range(0, len(keys), group_size)
    ]
    metric = target.replicate_arrays(metric)

    chain_draw_count = draw_count // len(keys)
    step_count = min(settings.chain_steps * step_multiplier, settings.max_steps / 4)
    step_count = max(int(step_count), _MIN_STEPS)
    while True:
        trace_steps = _select_steps(step_count, max(_MIN_TRACE_LENGTH, chain_draw_count))
        draw_steps = _select_steps(step_count, chain_draw_count)
        for group in groups:
            group.discard_steps(trace_steps, draw_steps)
        new_steps = [step for step in trace_steps if step > len(groups[0].losses)]
        # Threads cannot be interrupted, so each task is short.
        for steps in batched(new_steps, CHUNK_DRAWS, strict=False):
            advance_fn = methodcaller("advance", metric, steps, draw_steps)
            list(target.map_tasks(advance_fn, groups))
        traces = {name: _stack_traces(groups, name) for name in diagnostics.QUANTITIES}
        summary = diagnostics.summarize_traces(np.stack(list(traces.values()), -1))
        is_converged = not diagnostics.find_unconverged(summary).any()
        is_converged = bool(devices.broadcast_scalar(is_converged, target.mesh))
        if is_converged or step_count >= settings.max_steps:
            break
        step_count = min(int(step_count * _GROWTH), settings.max_steps)

    indices = np.linspace(len(draw_steps) - 1, 0, chain_draw_count).round().astype(int)
    draws = [draw for i in indices for group in groups for draw in group.draws[draw_steps[i]]]
    return Result(draws, traces, np.mean([group.losses for group in groups], 0), is_converged)


def _select_steps(step_count: int, min_count: int) -> range:
    """Return at least `min_count` evenly spaced steps after the discarded ones, or all of those.

    They are the multiples of a power of 2, so a longer run needs no step that a shorter one omits.
    """
    discarded_count = int(step_count * _DISCARDED_FRACTION)
    stride = 2 ** (max((step_count - discarded_count) // min_count, 1).bit_length() - 1)
    return range((discarded_count // stride + 1) * stride, step_count + 1, stride)


def _stack_traces(
    groups: list[_ChainGroup], name: str
) -> Float[np.ndarray, "chains draws latents"]:
    return np.concatenate(
        [np.stack([traces[name] for traces in group.traces.values()], 1) for group in groups]
    )
