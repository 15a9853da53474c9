"""Products and convolutions for a CPU in float32, where arithmetic is the limit.

Each computes what its torch counterpart does. A GPU is limited by memory and keeps to cuDNN.
"""

import torch
from torch import Tensor


def suits(x: Tensor) -> bool:
    return (
        x.device.type == "cpu"
        and x.dtype == torch.float32
        and not torch.compiler.is_compiling()
        and not torch.is_autocast_enabled("cpu")
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
    )
