"""What is done to real and generated pictures alike, before D sees them."""

import torch
from torch import Tensor


def shifted(images: Tensor, draws: Tensor, most: float) -> Tensor:
    """Move each picture by whole pixels, up to `most` of its side, and mirror it into the gap.

    `draws` holds two numbers in [0, 1) for each. Gradients pass through, as in DiffAugment.
    """
    side = images.shape[1]
    reach = int(most * side)
    if not reach:
        return images
    offsets = (draws * (2 * reach + 1)).long() - reach
    places = (torch.arange(side, device=images.device) + offsets[:, :, None]).abs()
    rows, columns = (side - 1 - (side - 1 - places).abs()).unbind(1)
    images = images.gather(1, rows[:, :, None, None].expand_as(images))
    return images.gather(2, columns[:, None, :, None].expand_as(images))
