"""Train and use text-to-image GANs."""

from __future__ import annotations

from os import PathLike
from typing import TYPE_CHECKING

from cafegan.errors import UserError

if TYPE_CHECKING:
    from cafegan.inference.model import Model

__all__ = ["UserError", "load"]
__version__ = "0.1.0"


def load(model: str | PathLike[str], device: str = "auto", cuda_graph: bool = True) -> Model:
    """Open a run's best checkpoint, one checkpoint, an exported folder or a hub's OWNER/NAME."""
    # Imported here so that `import cafegan` does not wait for torch.
    from cafegan.inference.model import Model

    return Model.load(model, device, cuda_graph)
