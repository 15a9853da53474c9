"""Inception's features of each object that a detector finds."""

from importlib.util import find_spec

import torch
from torch import Tensor

from cafegan.errors import UserError
from cafegan.metrics.features import FeatureNetwork, Images
from cafegan.metrics.inception import GalipInception
from cafegan.models.pixels import to_bytes
from cafegan.pretrained import hub_or_own

DETECTOR = "facebook/detr-resnet-50"
THRESHOLD = 0.5
# The least that DETR trained on. Pictures have no finer detail, and 800 costs three times as much.
SHORTER_SIDE, LONGEST_SIDE = 480, 800
CROPS_AT_ONCE = 8


class Objects(FeatureNetwork):
    """It gives a row for each object, and not for each image."""

    def __init__(self, inception: GalipInception, source: str | None = None) -> None:
        super().__init__()
        if find_spec("transformers") is None:
            raise UserError("object-fid needs a detector. Run: pip install transformers")
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        files = "model.safetensors", "config.json", "preprocessor_config.json"
        folder, name = hub_or_own(source or DETECTOR, *files)
        size = {"shortest_edge": SHORTER_SIDE, "longest_edge": LONGEST_SIDE}
        try:
            self.processor = transformers.DetrImageProcessor.from_pretrained(folder, size=size)
            self.detector, loading = transformers.DetrForObjectDetection.from_pretrained(
                folder, use_safetensors=True, output_loading_info=True
            )
            if loading["missing_keys"]:  # The library would leave these random.
                raise ValueError
        except (OSError, ValueError, RuntimeError):
            raise UserError(f"{name} is not a whole DETR. Give a model like {DETECTOR}.") from None
        self.inception, self.width = inception, inception.width
        self.identity = f"{inception.identity} on boxes of {name} at {SHORTER_SIDE} px"
        self.identity += f", above {THRESHOLD}"

    def forward(self, images: Images) -> Tensor:
        crops = [crop for image in images for crop in self.crops(image)]
        starts = range(0, len(crops), CROPS_AT_ONCE)
        features = [self.inception(crops[start : start + CROPS_AT_ONCE]) for start in starts]
        return torch.cat([images[0].new_zeros(0, self.width), *features])

    def crops(self, image: Tensor) -> list[Tensor]:
        """One image at a time, since padding a batch would move the boxes."""
        pixels = to_bytes(image).permute(2, 0, 1).cpu()
        inputs = self.processor(pixels, return_tensors="pt", input_data_format="channels_first")
        outputs = self.detector(**inputs.to(image.device))
        (found,) = self.processor.post_process_object_detection(
            outputs, THRESHOLD, [image.shape[:2]]
        )
        boxes = found["boxes"].round().clamp(min=0).int().tolist()
        crops = [image[top:bottom, left:right] for left, top, right, bottom in boxes]
        return [crop for crop in crops if crop.numel()]
