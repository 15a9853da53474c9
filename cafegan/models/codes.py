"""A photo's code: the noise from which G should draw that photo, given its caption.

It is the leading principal components of the photo's layout, less what the caption predicts of
them, and whitened. So codes are spread like the noise, and G must take the rest from the text.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from cafegan.models.centring import Measured

MAP_SIDE, THUMBNAIL_SIDE, THUMBNAIL_WEIGHT = 4, 8, 0.3
# With few photos some directions hardly vary, and whitening would blow up a new crop's.
LEAST_RELATIVE_VARIANCE, LARGEST_CODE = 0.01, 4
# A direction with a smaller share of the layouts' power holds only float32's rounding.
ROUNDING_POWER = 1e-9


def layout(images: Tensor, maps: Sequence[Tensor]) -> Tensor:
    """Where things are, from coarse feature maps, and their colours, from a thumbnail."""
    places = [_pooled(x.to(images.dtype), MAP_SIDE) / x.shape[-1] ** 0.5 for x in maps]
    return torch.cat([*places, THUMBNAIL_WEIGHT * _pooled(images, THUMBNAIL_SIDE)], dim=1)


def _pooled(x: Tensor, side: int) -> Tensor:
    """`adaptive_avg_pool2d`, which on Apple's MPS takes only sides that divide."""
    pixels, cells = (torch.arange(n, device=x.device) for n in (x.shape[1], side))
    offsets = pixels * side - cells[:, None] * len(pixels)
    overlaps = ((offsets > -side) & (offsets < len(pixels))).to(x.dtype)
    shares = overlaps / overlaps.sum(dim=1, keepdim=True)
    return torch.einsum("bhwc,ih,jw->bcij", x, shares, shares).flatten(1)


class Codes(Measured):
    basis: Tensor
    mean: Tensor
    prediction: Tensor
    whitening: Tensor

    def __init__(self, map_widths: Sequence[int], text_width: int, width: int) -> None:
        super().__init__()
        inputs = sum(map_widths) * MAP_SIDE**2 + 3 * THUMBNAIL_SIDE**2
        self.register_buffer("basis", torch.zeros(inputs, width))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("prediction", torch.zeros(text_width, width))
        self.register_buffer("whitening", torch.zeros(width, width))

    def fit(self, layouts: Tensor, text: Tensor) -> None:
        """`text` is centred. A fine-tune keeps the basis that G knows, and measures the rest."""
        layouts, text = layouts.cpu().double(), text.cpu().double()  # MPS has no float64.
        if not self.basis.any():
            components = _principal_components(layouts, len(self.mean))
            self.basis[:, : components.shape[1]] = components.to(self.basis)
        codes = layouts @ self.basis.cpu().double()

        deviations, centred = codes - codes.mean(dim=0), text - text.mean(dim=0)
        ridge = len(text) * torch.eye(text.shape[1])
        prediction = torch.linalg.solve(centred.T @ centred + ridge, centred.T @ deviations)
        rest = codes - text @ prediction

        variances, axes = torch.linalg.eigh(torch.atleast_2d(rest.T.cov(correction=0)))
        least = LEAST_RELATIVE_VARIANCE * variances.mean() + 1e-8
        self.mean.copy_(rest.mean(dim=0).float())
        self.prediction.copy_(prediction.float())
        # Of all whitenings, the symmetric one turns the axes least.
        self.whitening.copy_((axes * variances.maximum(least).rsqrt() @ axes.T).float())

    def forward(self, layouts: Tensor, text: Tensor) -> Tensor:
        rest = layouts @ self.basis - text @ self.prediction - self.mean
        return (rest @ self.whitening).clamp(-LARGEST_CODE, LARGEST_CODE)


def _principal_components(rows: Tensor, count: int) -> Tensor:
    """As unit columns: at most `count`, and only those in which the rows really differ."""
    centred = rows - rows.mean(dim=0)
    # There are fewer rows than features, so their own products are cheaper.
    powers, mixtures = torch.linalg.eigh(centred @ centred.T)
    real = powers > ROUNDING_POWER * rows.square().sum()
    components = F.normalize(centred.T @ mixtures[:, real].flip(1)[:, :count], dim=0)
    # An eigenvector's sign is the solver's choice, and may change with the machine.
    return components * components.gather(0, components.abs().argmax(dim=0, keepdim=True)).sign()
