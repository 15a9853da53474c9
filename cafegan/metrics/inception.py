"""The two Inception v3 networks behind FID, and the three ways of feeding them."""

import io
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
from torchvision.models import Inception3

from cafegan.errors import UserError
from cafegan.metrics.features import FeatureNetwork, planes
from cafegan.models.pixels import resized, to_bytes
from cafegan.pretrained import download, published_or_own, read_weights

NETWORK = "timm/inception_v3.tv_in1k"
INPUT_SIDE = 299


def inception_weights() -> Path:
    return download(NETWORK, "model.safetensors")


class _Inception(FeatureNetwork):
    width = 2048

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        for unit in network.eval().modules():  # Folding in the batch norms saves a fifth.
            if isinstance(norm := getattr(unit, "bn", None), nn.BatchNorm2d):
                unit.conv, unit.bn = fuse_conv_bn_eval(unit.conv, norm), nn.Identity()  # type: ignore[type-var]
        self.network = network.to(memory_format=torch.channels_last).requires_grad_(False)

    def embed(self, inputs: Tensor) -> Tensor:
        return self.network(inputs.contiguous(memory_format=torch.channels_last)).flatten(1)


class GalipInception(_Inception):
    """torchvision's, fed as GALIP and DF-GAN feed it."""

    identity, unrounded = NETWORK, True

    def __init__(self) -> None:
        with torch.device("meta"):
            # `transform_input` expects normalised input. The papers' code gives it [0, 1], and
            # their scores depend on that.
            network = Inception3(aux_logits=False, transform_input=True, init_weights=False)
        network.load_state_dict(read_weights(inception_weights()), assign=True)
        network.fc = nn.Identity()
        super().__init__(network)

    def prepare(self, images: Tensor) -> Tensor:
        return planes(resized((images + 1) / 2, INPUT_SIDE, "bilinear", antialias=False))


class StandardInception(_Inception):
    """torch-fidelity's port of the 2015 TensorFlow network, with its resizing or clean-fid's."""

    def __init__(self, clean: bool, own_weights: str | None = None) -> None:
        from torch_fidelity import feature_extractor_inceptionv3 as port

        weights, name = published_or_own(port.URL_INCEPTION_V3, own_weights, "inception")
        # The library would unpickle a file whole, so it gets one that holds only tensors.
        torch.save(weights, checked := io.BytesIO())
        checked.seek(0)
        try:
            network = port.FeatureExtractorInceptionV3("inception", ["2048"], checked)
        except RuntimeError:
            raise UserError(
                f"{own_weights} is not FID's Inception. Give the file at {port.URL_INCEPTION_V3}"
            ) from None
        *layers, _classifier = network.children()
        super().__init__(nn.Sequential(*layers))
        self.clean, self._like_tensorflow = clean, port.interpolate_bilinear_2d_like_tensorflow1x
        self.identity = f"{name}, {'bicubic' if clean else 'TensorFlow-style bilinear'} resizing"

    def prepare(self, images: Tensor) -> Tensor:
        pixels = to_bytes(images).float()
        if self.clean:
            return (planes(resized(pixels, INPUT_SIDE)).clamp(0, 255) - 128) / 128
        size = INPUT_SIDE, INPUT_SIDE
        return (self._like_tensorflow(planes(pixels), size, align_corners=False) - 128) / 128
