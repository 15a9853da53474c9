"""What the step needs of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from cafegan.config.schema import Config
from cafegan.models.centring import measurements
from cafegan.ranks import Ranks


class Learner(ABC):
    """One network with its Adam.

    Its state is named by parameter and holds whole tensors, so it moves between backends and
    between numbers of ranks.
    """

    def __init__(self, network: nn.Module, rate: float, config: Config, ranks: Ranks) -> None:
        self.network, self.rate, self.ranks, self.device = network, rate, ranks, ranks.device
        self.parameters: list[Tensor] = list(network.parameters())
        self.parts = config.micro_batches or 1
        beta1, beta2 = config.optim.beta1, config.optim.beta2
        self.adam = torch.optim.Adam(
            self.parameters,
            rate,
            (beta1, beta2),
            fused=True,
            capturable=ranks.device.type == "cuda",
        )
        # With beta1 = 0 the first moment is only the last gradient, and is never read again.
        self.moments = ("exp_avg", "exp_avg_sq") if beta1 else ("exp_avg_sq",)
        kernels = [parameter for parameter in self.parameters if parameter.dim() == 4]
        self.kernels_to_orthogonalise = kernels if config.optim.orthogonalise else []

    @abstractmethod
    def backward(self, loss: Tensor, part: int) -> None:
        """Take in the mean loss of one micro-batch. `part` counts them from 0."""

    @abstractmethod
    def update(self) -> None:
        """Apply the gradient of the mean loss over all micro-batches and ranks."""

    @abstractmethod
    def _optimiser_state(self) -> dict[str, Tensor]: ...

    @abstractmethod
    def _load_optimiser_state(self, state: Mapping[str, Tensor]) -> None: ...

    def _start_adam_state(self, parameter: Tensor, updates: Tensor) -> dict[str, Tensor]:
        # Fused Adam needs each moment laid out in memory like its parameter.
        state = {moment: torch.zeros_like(parameter) for moment in ("exp_avg", "exp_avg_sq")}
        self.adam.state[parameter] = {"step": updates.to(self.device, copy=True), **state}
        return state

    def _weights(self) -> dict[str, Tensor]:
        return dict(self.network.named_parameters()) | measurements(self.network)

    def state(self) -> dict[str, Tensor]:
        """Live tensors. Every rank must call this together."""
        weights = {f"weights/{n}": w.detach() for n, w in self._weights().items()}
        return weights | self._optimiser_state()

    @torch.no_grad()
    def load(self, state: Mapping[str, Tensor]) -> None:
        for name, weight in self._weights().items():
            weight.copy_(state[f"weights/{name}"])
        if "updates" in state:
            self._load_optimiser_state(state)
