"""DeepSpeed's ZeRO-1 and ZeRO-2, in which each rank keeps a slice of Adam's state."""

import os
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from cafegan.config.schema import Config
from cafegan.errors import UserError
from cafegan.ranks import Ranks
from cafegan.training.backends.learner import Learner
from cafegan.training.backends.orthogonal import orthogonalised

# DeepSpeed's default of 500 million would allocate 2 GB for each network.
GRADIENTS_PER_BUCKET = 25_000_000


class ZeroLearner(Learner):
    def __init__(self, network: nn.Module, rate: float, config: Config, ranks: Ranks) -> None:
        # ZeRO flattens each parameter, and takes it to be in the default layout.
        for parameter in network.parameters():
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
        super().__init__(network, rate, config, ranks)
        self.deepspeed = _start_deepspeed(ranks)
        # Accelerate's plugin binds `backward` to one engine, and a GAN has two.
        self.engine, *_ = self.deepspeed.initialize(
            model=_ParametersOf(network),
            optimizer=self.adam,
            config={
                "train_micro_batch_size_per_gpu": 1,
                "gradient_accumulation_steps": self.parts,
                "gradient_clipping": 0.0,
                "zero_optimization": {
                    "stage": config.zero_stage,
                    "reduce_bucket_size": GRADIENTS_PER_BUCKET,
                },
            },
        )

    def backward(self, loss: Tensor, part: int) -> None:
        self.engine.set_gradient_accumulation_boundary(part == self.parts - 1)
        self.engine.backward(loss / self.parts, scale_wrt_gas=False)

    def update(self) -> None:
        utils = self.deepspeed.utils
        for kernel in self.kernels_to_orthogonalise:
            utils.safe_set_full_grad(kernel, orthogonalised(utils.safe_get_full_grad(kernel)))
        self.engine.step()

    def load(self, state: Mapping[str, Tensor]) -> None:
        super().load(state)
        self.engine.optimizer.refresh_fp32_params()

    def _optimiser_state(self) -> dict[str, Tensor]:
        if not self.adam.state:
            return {}
        gather = self.deepspeed.utils.safe_get_full_optimizer_state
        return {"updates": self.adam.state[self._slice]["step"]} | {
            f"{moment}/{name}": gather(parameter, moment)
            for name, parameter in self.network.named_parameters()
            for moment in self.moments
        }

    def _load_optimiser_state(self, state: Mapping[str, Tensor]) -> None:
        # Adam makes its state at its first step, and only then does ZeRO map parameters onto it.
        self._start_adam_state(self._slice, state["updates"])
        self.engine.optimizer._lazy_init_hp_params_optimizer_state()
        scatter = self.deepspeed.utils.safe_set_full_optimizer_state
        for name, parameter in self.network.named_parameters():
            for moment in self.moments:
                if f"{moment}/{name}" in state:
                    scatter(parameter, state[f"{moment}/{name}"], moment)

    @property
    def _slice(self) -> Tensor:
        return self.engine.optimizer.single_partition_of_fp32_groups[0]


class _ParametersOf(nn.Module):
    """DeepSpeed hooks the modules that it is given. It gets none, which keeps them compilable."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.parameter_list = nn.ParameterList(network.parameters())


def _start_deepspeed(ranks: Ranks) -> Any:
    if ranks.device.type == "mps":
        raise UserError("DeepSpeed does not run on Apple's MPS. Use --backend ddp.")
    os.environ["DS_ACCELERATOR"] = ranks.device.type
    os.environ.setdefault("LOCAL_RANK", str(ranks.device.index or 0))
    import deepspeed

    # On a CPU it would spend minutes compiling an all-reduce that only helps inference.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.utils.logger.setLevel("ERROR")
    if not dist.is_initialized():  # DeepSpeed wants a process group even for one process.
        backend = "nccl" if ranks.device.type == "cuda" else "gloo"
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=0, world_size=1)
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)
    return deepspeed
