"""Stored models with a synthetic sampler status and traces."""

import numpy as np

import hlvae_jax as hl
from hlvae_jax.core.copula.diagnostics import QUANTITIES, Status
from tests.paths import STORED


def set_run(buffers, status, failures=()):
    """Give `buffers` a `status`, and traces in which each (latent, quantity) of `failures` fails.

    The first failure is the worst. If `failures` is None, there are no traces.
    """
    buffers["status"] = np.array(status, np.int32)
    if failures is None:
        return
    shape = 4, 64, len(buffers["marginal_transforms"]["level"])
    rng = np.random.default_rng(0)
    traces = {name: rng.standard_normal(shape, np.float32) for name in QUANTITIES}
    for index, (latent_index, quantity) in enumerate(failures):
        traces[quantity][..., latent_index] += np.arange(4)[:, None] * 2 / (index + 1)
    if shape[2] == 1:
        traces["correlation"][:] = 0
    buffers["traces"] = traces


def load_with_run(status, failures=(), auxiliary_failures=(), file_name="v2-hlvae.hlvae"):
    """Return a stored model. The default has the latents glucose, events, smoker and stage.

    Its auxiliary model has the one latent age.
    """
    model = hl.load(STORED / file_name)
    buffers = model.fitted.state.buffers
    set_run(buffers["joint"], status, failures)
    auxiliary_status = Status.NOT_CONVERGED if auxiliary_failures else Status.CONVERGED
    if failures is not None:
        set_run(buffers["auxiliary"]["joint"], auxiliary_status, auxiliary_failures)
    return model


def replace_training(monkeypatch, model, *, interrupted=False):
    """Make every `HLVAE.fit` return the state of `model`, without training."""
    stage = hl.core.FitResult(model.fitted.state, 1, [1.0], [], interrupted)
    monkeypatch.setattr(hl.HLVAE, "_train_model", lambda *_: (model.fitted, {"training": stage}))
