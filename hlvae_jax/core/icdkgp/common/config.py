"""The configuration of ICDKGP, and its values in the paper."""

from dataclasses import dataclass
from typing import Literal

from hlvae_jax.core.gp import kernels

LATENT_SIZE = 10  # of the encoder's output, and of a subject's embedding


@dataclass(frozen=True)
class Form:
    """The configuration of y = linear terms + μ(x) + GP(e(x)) + subject process + noise.

    The defaults select the ensemble model, and `PAPER` is the model of the paper.

    Parameters
    ----------
    linear
        Whether to fit a slope for each covariate and a trend in time, before the networks.
    courses
        Whether each subject has a process in time: a level, a slope and serial correlation.
    jumps
        Whether that process also has a level that jumps at random times.
    embedding
        Whether each training subject has a learned vector, which is the second half of e.
    members
        The number of deep kernels in the ensemble, each of which holds out one fold of subjects.
        With an embedding or without linear terms, the paper's GP and mean replace the ensemble.
        Otherwise 0 is valid only for prediction from a saved state. The parameters below apply
        to the paper's model, except that `n_clusters` also limits the ensemble's clusters.
    n_states
        K, the number of states of the state-space mean μ; 0 omits μ.
    n_clusters, temperature, penalties
        M, τ and (λ₁, λ₂, λ₃).
    scores
        Whether s is the softmax of k / τ or of log k / τ.
    mapping
        Whether stage 3 evaluates the GP at ê = Σ s z, and not at e.
    kmeans
        Whether stage 3 initializes its centres by k-means, and not at random rows.
    stages
        How many of the three stages to run.
    hidden, dropout, weight_decay
        The networks' hidden width, dropout rate and weight decay.
    noise_floor
        The minimum noise variance, of the standardized outcome.
    calibrate
        Whether to fit the predictive scale and degrees of freedom on held-out values.

    Examples
    --------
    >>> core.icdkgp.Form(jumps=False).courses
    True
    """

    linear: bool = True
    courses: bool = True
    jumps: bool = True
    embedding: bool = False
    hidden: int = 32
    dropout: float = 0.2
    weight_decay: float = 1.0
    n_states: int = 30
    n_clusters: int = 10
    temperature: float = 0.5
    penalties: tuple[float, float, float] = (0.1, 0.1, 0.001)
    scores: Literal["kernel", "log_kernel"] = "log_kernel"
    mapping: bool = False
    kmeans: bool = True
    stages: int = 3
    noise_floor: float = 1e-5
    calibrate: bool = True
    members: int = 5

    def __post_init__(self) -> None:
        object.__setattr__(self, "penalties", tuple(self.penalties))
        if self.jumps and (self.embedding or not self.courses):
            raise ValueError("jumps=True needs courses=True and embedding=False.")
        if self.scores not in ("kernel", "log_kernel"):
            raise ValueError(f"scores must be 'kernel' or 'log_kernel', not {self.scores!r}.")
        if self.stages not in (1, 2, 3):
            raise ValueError(f"stages must be 1, 2 or 3, not {self.stages!r}.")
        if self.members != 0 and not self.members >= 2:
            raise ValueError(f"members must be 0, or 2 or more, not {self.members!r}.")
        for name in ("hidden", "n_clusters", "temperature", "noise_floor"):
            if not getattr(self, name) > 0:
                raise ValueError(f"{name} must be above 0, not {getattr(self, name)!r}.")

    @property
    def is_ensemble(self) -> bool:
        """Whether the form selects the ensemble model, and not the paper's."""
        return bool(self.members) and self.linear and not self.embedding

    @property
    def kernel(self) -> kernels.Kernel:
        """The longitudinal deep kernel on e: one term for each of its halves."""
        covariate_kernel = kernels.Radial(0, LATENT_SIZE)
        if not self.embedding:
            return covariate_kernel
        return covariate_kernel + kernels.Radial(LATENT_SIZE, LATENT_SIZE)


PAPER = Form(
    linear=False,
    courses=False,
    jumps=False,
    embedding=True,
    hidden=16,
    weight_decay=0.0,
    scores="kernel",
    mapping=True,
    noise_floor=1e-4,
    members=0,
)
