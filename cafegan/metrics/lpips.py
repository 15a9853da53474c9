"""LPIPS version 0.1 on AlexNet, from torchmetrics."""

import torch
from torch import Tensor, nn
from torchvision.models import AlexNet_Weights

from cafegan.errors import UserError
from cafegan.metrics.features import planes
from cafegan.models.pixels import resized
from cafegan.pretrained import published_or_own

SMALLEST_SIDE = 32


class Lpips(nn.Module):
    def __init__(self, own_weights: str | None = None) -> None:
        super().__init__()
        # The public class can only download its backbone, and takes no file.
        from torchmetrics.functional.image.lpips import _LPIPS

        weights, name = published_or_own(AlexNet_Weights.IMAGENET1K_V1.url, own_weights, "alexnet")
        self.identity = f"LPIPS 0.1 on {name}"
        with torch.random.fork_rng(devices=[]):
            self.network = _LPIPS(net="alex", pnet_rand=True)
        backbone = self.network.net
        try:
            backbone.load_state_dict(
                {n: weights[f"features.{n.partition('.')[2]}"] for n in backbone.state_dict()}
            )
        except (KeyError, RuntimeError):
            raise UserError(f"{own_weights} is not torchvision's AlexNet. Give that.") from None

    def forward(self, picture: Tensor, photo: Tensor) -> Tensor:
        """Both are resized to the photo's side."""
        side = max(len(photo), SMALLEST_SIDE)
        pair = (planes(resized(image[None], side).clamp(-1, 1)) for image in (picture, photo))
        return self.network(*pair).squeeze()
