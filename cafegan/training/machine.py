"""The settings that were left to the machine. None of them changes the model."""

import os
from datetime import timedelta
from math import ceil, floor

import torch
from torch import Tensor

from cafegan.config.schema import Config
from cafegan.console import say
from cafegan.devices import cores_per_rank, memory_bytes, pick_device, why_no_gpu
from cafegan.errors import UserError
from cafegan.launchers import launcher_was_told, separate_compile_caches
from cafegan.models.networks import Networks
from cafegan.ranks import Ranks
from cafegan.training.step import autocast

MOST_WORKERS = 8
# Backward's own tensors come on top of the activations that the graphs keep.
PEAK_PER_KEPT_BYTE = 1.4
# Weight, gradient, two moments, and the average with its copies.
BYTES_PER_PARAMETER = 7 * 4
# The frozen CLIP, and scoring, which runs while a CUDA graph holds on to the step's memory.
RESERVED_BYTES = 3e9
USABLE_MEMORY = {"cuda": 0.92, "mps": 0.5, "cpu": 0.5}


def join(config: Config) -> Ranks:
    """Meet the other ranks."""
    if config.device == "auto" and launcher_was_told("cpu"):
        config = config.model_copy(update={"device": "cpu"})
    require_gpu(config)
    separate_compile_caches()
    return Ranks.join(config.device, timedelta(seconds=config.hang_seconds))


def require_gpu(config: Config) -> None:
    """Refuse a run that would crawl on a CPU that nobody chose."""
    if config.device == "auto" and config.needs_gpu and pick_device().type == "cpu":
        raise UserError(
            f"A {config.size} run needs a GPU, and there is none. {why_no_gpu()}\n"
            "To train on the CPU all the same, give --device cpu; --size tiny suits it."
        )


def fit_to_machine(config: Config, networks: Networks, ranks: Ranks) -> Config:
    if config.precision == "auto":
        config = config.model_copy(update={"precision": _precision(config, ranks.device)})
    counts = config.micro_batch_counts(ranks.count)
    wanted = config.micro_batches or _micro_batches(config, networks, ranks)
    enough = [count for count in counts if count >= wanted] or counts[-1:]
    # Where it can, each rank keeps whole groups, which need no exchange.
    share = config.batch_size // ranks.count
    whole = [count for count in enough if share // count % config.norm_group == 0]
    parts = (enough if config.micro_batches else whole or enough)[0]
    if config.micro_batches not in (None, parts):
        say(
            f"Each batch is split into {parts} micro-batch(es), not {wanted}, which would cut "
            f"the batch norms' groups of {config.norm_group}."
        )
    elif parts > 1 and not config.micro_batches:
        say(f"To fit in memory, each batch is split into {parts} micro-batches.")
    return config.model_copy(update={"micro_batches": parts})


def loader_workers(config: Config, device: torch.device) -> int:
    if config.workers is not None:
        return config.workers
    if device.type != "cuda":
        return 0
    return min(MOST_WORKERS, max(1, cores_per_rank() - 1))


def _precision(config: Config, device: torch.device) -> str:
    launcher = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if launcher == "bf16" or (launcher == "fp16" and config.backend == "ddp"):
        return launcher
    if device.type != "cuda":
        return "float32"
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return "bf16"
    return "fp16" if config.backend == "ddp" else "float32"


def _micro_batches(config: Config, networks: Networks, ranks: Ranks) -> int:
    per_sample = _kept_bytes(config, networks, 2) - _kept_bytes(config, networks, 1)
    trained = (*networks.generator.parameters(), *networks.discriminator.parameters())
    room = USABLE_MEMORY[ranks.device.type] * memory_bytes(ranks.device)
    room -= RESERVED_BYTES + BYTES_PER_PARAMETER * sum(parameter.numel() for parameter in trained)
    share, most = config.batch_size // ranks.count, room / (PEAK_PER_KEPT_BYTE * per_sample)
    return ceil(share / max(1, floor(most)))


def _kept_bytes(config: Config, networks: Networks, samples: int) -> int:
    """What autograd keeps of a step's passes through G, CLIP and D."""
    kept: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> None:
        kept[tensor.untyped_storage().data_ptr()] = tensor.detach()

    device = networks.generator.stem.weight.device
    noise = torch.zeros(samples, config.model.generator.noise_width, device=device)
    text = torch.zeros(samples, networks.generator.text_width, device=device)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: noise), autocast(config, device):
        images = networks.generator(noise, text)
        levels, _ = networks.perceive(images, config.loss.similarity_weight > 0)
        for _ in ("real", "fake", "penalty"):
            networks.discriminator([level.clone() for level in levels], text)
    return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())
