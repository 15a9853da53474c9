"""One process, or many through Accelerate's DDP."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from cafegan.config.schema import Config
from cafegan.ranks import Ranks
from cafegan.training.backends.learner import Learner
from cafegan.training.backends.orthogonal import orthogonalised

T = TypeVar("T")


class _Caller(nn.Module):
    """Lets a whole loss, penalty included, be the one forward pass that DDP expects."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, function: Callable[..., T], *arguments: Any) -> T:
        return function(self.network, *arguments)


class DdpLearner(Learner):
    def __init__(self, network: nn.Module, rate: float, config: Config, ranks: Ranks) -> None:
        super().__init__(network, rate, config, ranks)
        self.caller: nn.Module = _Caller(network)
        if ranks.accelerator is not None:
            # Accelerate does not yet know the name that replaces it.
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            # It speaks of 1x1 kernels, whose layouts differ only in name.
            warnings.filterwarnings("ignore", "Grad strides do not match bucket view")
            self.caller = ranks.accelerator.prepare_model(self.caller, device_placement=False)
        # Each network has its own scaler: D's gradients and G's overflow at different scales.
        self.scaler = torch.amp.GradScaler(ranks.device.type, enabled=config.precision == "fp16")

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        if isinstance(self.caller, DistributedDataParallel) and not last:
            return self.caller.no_sync()
        return nullcontext()

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        result: T = self.caller(function, *arguments)
        return result

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def update(self) -> None:
        if self.kernels_to_orthogonalise:
            self.scaler.unscale_(self.adam)
        for kernel in self.kernels_to_orthogonalise:
            assert kernel.grad is not None
            kernel.grad.copy_(orthogonalised(kernel.grad))
        self.scaler.step(self.adam)
        self.scaler.update()
        self.adam.zero_grad()

    def _optimiser_state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for name, parameter in self.network.named_parameters():
            if kept := self.adam.state.get(parameter):
                state |= {f"{moment}/{name}": kept[moment] for moment in self.moments}
                state["updates"] = kept["step"]
        if scaling := self.scaler.state_dict():
            state["loss_scale"] = torch.tensor([scaling["scale"], scaling["_growth_tracker"]])
        return state

    def _load_optimiser_state(self, state: Mapping[str, Tensor]) -> None:
        for name, parameter in self.network.named_parameters():
            for moment, tensor in self._start_adam_state(parameter, state["updates"]).items():
                if f"{moment}/{name}" in state:
                    tensor.copy_(state[f"{moment}/{name}"])
        if self.scaler.is_enabled() and "loss_scale" in state:
            scale, clean_steps = state["loss_scale"].tolist()
            scaling = {"scale": scale, "_growth_tracker": int(clean_steps)}
            self.scaler.load_state_dict(self.scaler.state_dict() | scaling)
