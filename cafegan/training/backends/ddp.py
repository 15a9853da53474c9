"""Plain data parallelism: each rank has all of the state, and they sum their gradients.

torch's DDP wrapper would reduce from hooks inside the backward pass, which a CUDA graph could
then not hold. Here the backward pass only fills one flat buffer, and `update` reduces it.
"""

from collections.abc import Mapping
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor, nn

from cafegan.config.schema import Config
from cafegan.ranks import Ranks
from cafegan.training.backends.learner import Learner
from cafegan.training.backends.orthogonal import orthogonalised

ALIGNMENT = 16  # Fused Adam vectorises its reads only if each tensor starts on a boundary.


class DdpLearner(Learner):
    def __init__(self, network: nn.Module, rate: float, config: Config, ranks: Ranks) -> None:
        super().__init__(network, rate, config, ranks)
        # Each network has its own scaler: D's gradients and G's overflow at different scales.
        self.scaler = torch.amp.GradScaler(ranks.device.type, enabled=config.precision == "fp16")
        if ranks.count > 1:  # Different kinds of CPU draw slightly different first weights.
            for parameter in self.parameters:
                dist.broadcast(first := parameter.detach().contiguous(), src=0)
                parameter.detach().copy_(first)
        sizes = [-(-p.numel() // ALIGNMENT) * ALIGNMENT for p in self.parameters]
        *starts, total = accumulate(sizes, initial=0)
        self._flat = self.parameters[0].new_zeros(total)
        self.gradients = [
            self._flat.as_strided(parameter.shape, parameter.stride(), start)
            for parameter, start in zip(self.parameters, starts, strict=True)
        ]
        """This rank's share of each parameter's gradient, times the loss scale."""

    def backward(self, loss: Tensor, part: int) -> None:
        share = self.scaler.scale(loss / (self.parts * self.ranks.count))
        found = torch.autograd.grad(share, self.parameters, materialize_grads=True)
        (torch._foreach_add_ if part else torch._foreach_copy_)(self.gradients, found)

    def update(self) -> None:
        if self.ranks.count > 1:
            dist.all_reduce(self._flat)
        for parameter, gradient in zip(self.parameters, self.gradients, strict=True):
            parameter.grad = gradient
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
