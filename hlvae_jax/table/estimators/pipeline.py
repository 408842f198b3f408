"""The interface of a step in a scikit-learn `Pipeline`, without a dependency on scikit-learn."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, Self

from hlvae_jax.table.frames.adapters import Frame
from hlvae_jax.table.frames.column import format_list


@dataclass(eq=False, repr=False)
class PipelineStep(ABC):
    """The base of a dataclass whose fields are its constructor's arguments, stored unchanged."""

    @abstractmethod
    def fit(self, frame: Frame, y: Any = None) -> Self:
        """Train on `frame`."""

    @abstractmethod
    def impute(self, frame: Frame) -> Frame:
        """Return `frame` with its missing values imputed."""

    def transform(self, frame: Frame) -> Frame:
        """Return `impute(frame)`."""
        return self.impute(frame)

    def fit_transform(self, frame: Frame, y: Any = None, **options: Any) -> Frame:
        """Fit on `frame`, and return it with its missing values imputed."""
        return self.fit(frame, y, **options).transform(frame)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments by name."""
        return {field.name: getattr(self, field.name) for field in fields(self) if field.init}

    def set_params(self, **params: Any) -> Self:
        """Set constructor arguments, which take effect at the next `fit`."""
        valid_names = list(self.get_params())
        for name in params:
            if name not in valid_names:
                raise ValueError(
                    f"{name!r} is not an argument. Choose from {format_list(valid_names, 20)}."
                )
        vars(self).update(params)
        return self

    def set_output(self, *, transform: str | None = None) -> Self:
        """Ignore `transform`: the output always has the frame type of the input."""
        return self

    def get_feature_names_out(self, input_features: Any = None) -> Any:
        """Return `input_features`, because imputation does not change the columns."""
        if input_features is None:
            raise ValueError("Pass input_features: the output has the same columns as the input.")
        return input_features

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import InputTags, Tags, TargetTags, TransformerTags

        inputs = InputTags(allow_nan=True, categorical=True, string=True)
        return Tags(None, TargetTags(required=False), TransformerTags(), input_tags=inputs)
