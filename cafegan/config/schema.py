"""Every setting. The defaults are CAFE-GAN's at the paper's size."""

from math import ceil, gcd
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from cafegan.config.data import DataLocation, without_query
from cafegan.config.hub import ModelLocation
from cafegan.config.metrics import METRICS, MOST_SAMPLES

AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]
Decay = Annotated[float, Field(ge=0, lt=1)]
LARGEST_SIDE = 2048


def _ranking(name: str) -> str:
    ranking = [name for name, metric in METRICS.items() if metric.better]
    if name.lower() not in ranking:
        raise ValueError(f"Choose from {', '.join(ranking)}")
    return name.lower()


RankingMetric = Annotated[str, AfterValidator(_ranking)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class ClipConfig(Section):
    name: str = "ViT-B-32-quickgelu"
    """An open_clip ViT, or `toy`: a very small one for tests, whose weights must be `random`."""
    pretrained: str = "openai"
    """Its open_clip weights. With `random` a model downloads nothing, and serves only timing."""
    image_size: PositiveInt = 224
    """Side of CLIP's input, a multiple of its patch size."""
    preprocessing: Literal["clip", "openai", "galip"] = "clip"
    """The weights' own, that with OpenAI's colour statistics, or the public GALIP code's."""

    @model_validator(mode="after")
    def _has_weights(self) -> Self:
        if self.name == "toy" and self.pretrained != "random":
            raise ValueError("the toy CLIP has no weights, so give --model.clip.pretrained random")
        return self


class TextConfig(Section):
    encoder: Literal["clip", "damsm"] = "clip"
    """The frozen text encoder: CLIP's transformer, or the published DF-GAN's bi-LSTM."""
    weights: AbsolutePath | None = None
    """For `damsm`: its text_encoderN.pth."""
    vocabulary: AbsolutePath | None = None
    """For `damsm`: the dataset's captions_DAMSM.pickle."""


class GeneratorConfig(Section):
    noise_width: PositiveInt = 100
    """Dimensions of z."""
    text_spread: PositiveFloat | None = None
    """Centre the text on the training captions' mean, and scale it to this deviation."""
    project_text: bool = True
    """Pass the text embedding through a trainable linear layer."""
    text_in_stem: bool = True
    """Give the first layer the text as well as the noise."""
    affine_width: PositiveInt | None = None
    """Hidden width of the affine MLPs. `none` matches each layer's channels."""
    f_module: bool = True
    """Put the F-module and its ViT adapter between the first layer and the up blocks."""
    fusion_blocks: NonNegativeInt = 4
    """Residual blocks in the F-module."""
    fusion_channels: Annotated[int, Field(ge=2)] = 64
    """Their width."""
    fusion_attention: bool = True
    """Coordinate attention in the F-module."""
    adapter_blocks: PositiveInt = 12
    """Frozen ViT blocks in the adapter."""
    prompt_blocks: tuple[NonNegativeInt, ...] = Field((1, 2, 3, 4, 5, 6, 7, 8), min_length=1)
    """The adapter's blocks, from 0, that get a prompt token."""
    channels: tuple[PositiveInt, ...] = Field((512, 512, 512, 256, 128, 64), min_length=1)
    """Output channels of each up block."""
    resolutions: tuple[PositiveInt, ...] = (8, 16, 32, 64, 128, 224)
    """Output side of each up block. The last is the picture's."""
    up_attention: bool = True
    """Coordinate attention in the up blocks."""
    up_block: Literal["plain", "normalised"] = "plain"
    """`normalised` is DF-GAN+'s: four convolutions, each after a batch norm and an affine."""
    tanh: bool = False
    """End with a tanh."""
    truncation: NonNegativeFloat | None = None
    """Sample from this multiple of a normal cut off at ±2. Training's noise is never cut."""

    @property
    def side(self) -> int:
        return self.resolutions[-1]

    @property
    def has_batch_norms(self) -> bool:
        in_fusion = self.f_module and self.fusion_blocks > 0 and self.fusion_attention
        return in_fusion or self.up_attention or self.up_block == "normalised"

    @model_validator(mode="after")
    def _can_be_built(self) -> Self:
        if len(self.channels) != len(self.resolutions):
            raise ValueError("channels and resolutions need one value for each up block")
        if list(self.resolutions) != sorted(self.resolutions):
            raise ValueError("resolutions must not shrink")
        if self.side > LARGEST_SIDE:
            raise ValueError(f"resolutions must not pass {LARGEST_SIDE}")
        if self.up_block == "normalised" and self.up_attention:
            raise ValueError("a normalised up-block has no attention, so set up-attention false")
        if len(set(self.prompt_blocks)) < len(self.prompt_blocks):
            raise ValueError("prompt-blocks must not repeat")
        if max(self.prompt_blocks) >= self.adapter_blocks:
            raise ValueError("each of prompt-blocks must be less than adapter-blocks")
        return self


class DiscriminatorConfig(Section):
    reads: Literal["clip", "pixels", "resnet"] = "clip"
    """What D judges: frozen CLIP features, the pixels as in DF-GAN, or a frozen ResNet's maps."""
    taps: tuple[NonNegativeInt, ...] = Field((1, 4, 7), min_length=1)
    """The ViT blocks, from 0, whose patch tokens D reads."""
    project_to: PositiveInt | None = None
    """Project each tap to this many channels. `none` keeps CLIP's width."""
    channels: PositiveInt = 512
    """Channels that reach the head."""
    head_channels: PositiveInt = 128
    """Hidden channels of the head."""

    @model_validator(mode="after")
    def _taps_rise(self) -> Self:
        if list(self.taps) != sorted(set(self.taps)):
            raise ValueError("taps must rise, with no repeats")
        return self


class ModelConfig(Section):
    clip: ClipConfig = ClipConfig()
    text: TextConfig = TextConfig()
    generator: GeneratorConfig = GeneratorConfig()
    discriminator: DiscriminatorConfig = DiscriminatorConfig()
    crop_size: Annotated[int, Field(ge=1, le=LARGEST_SIDE)] = 256
    """Side of the real crops that the model trains on and is scored against."""


class LossConfig(Section):
    penalty_weight: NonNegativeFloat = 2.0
    """k in equation 10."""
    penalty_power: Annotated[float, Field(ge=1)] = 6.0
    """p in equation 10."""
    penalty_norm: Literal["sum", "joint"] = "sum"
    """The sum of the image's and the text's gradient norms, or GALIP's one norm over both."""
    regulariser_weight: NonNegativeFloat = 1e-3
    """Weight of the feature regulariser, equation 9."""
    similarity_weight: NonNegativeFloat = 4.0
    """Weight of CLIP's similarity, equation 11."""
    range_weight: NonNegativeFloat = 0.0
    """Weight of a penalty on pixels beyond twice their range. It is not in the papers."""
    mismatch: Literal["hinge", "ranked"] = "hinge"
    """A photo with another's caption counts as fake, or must only rank below the true pair."""
    reconstruction_weight: NonNegativeFloat = 0.0
    """Weight of the distance from a photo to the picture that G draws from its code."""
    reconstructed_share: Annotated[float, Field(ge=0, le=1)] = 0.7
    """With that weight, the share of pictures drawn from codes and not from plain noise."""


class OptimConfig(Section):
    lr_g: PositiveFloat = 1e-4
    """G's learning rate."""
    lr_d: PositiveFloat = 4e-4
    """D's learning rate."""
    beta1: Decay = 0.0
    """Adam's first decay."""
    beta2: Decay = 0.9
    """Adam's second decay."""
    orthogonalise: bool = False
    """Even out the singular values of each convolution's gradient, before Adam sees it."""


class EmaConfig(Section):
    half_life: NonNegativeInt = 32_000
    """Half-life of the averaged generator, in samples. 0 turns averaging off."""
    ramp: PositiveFloat = 0.05
    """The half-life never exceeds this share of the samples seen."""
    calibration_samples: PositiveInt | None = None
    """Captions for the average's batch statistics: 256 on CUDA, 48 on MPS, 16 on a CPU."""


class WandbConfig(Section):
    mode: Literal["auto", "offline", "disabled"] = "auto"
    """`auto` is online if you are logged in and the server answers, and offline otherwise."""
    project: str | None = None
    """W&B project. `none` takes WANDB_PROJECT, or else `cafegan`."""
    entity: str | None = None
    """W&B team or user."""


class Config(Section):
    recipe: str = "cafegan"
    """Which model to train: cafegan, cafegan-plus, galip, dfgan, dfgan-plus or ablation-*."""
    size: str = "paper"
    """paper, small or tiny. With no --data the default is tiny."""
    data: DataLocation | None = None
    """A prepared dataset, or any WebDataset path, pattern or URL. `none` is generated shapes."""
    eval_data: DataLocation | None = None
    """Held-out shards, or a prepared dataset's test split, to score on in place of --data's."""
    run: AbsolutePath
    """The run's folder, by default under runs/. Under torchrun, spell it --run-dir."""
    start_from: AbsolutePath | None = None
    """A checkpoint whose whole state this run begins with. Also spelt --from."""
    init: ModelLocation | None = None
    """A model whose weights this run begins with, at step 0 and on any data."""
    steps: NonNegativeInt | None = None
    """Length of the run in steps. A larger value extends a run."""
    epochs: PositiveFloat | None = 1500
    """Length of the run in passes over the data, in place of --steps."""
    batch_size: Annotated[int, Field(ge=2)] = 64
    """Samples in one step, over all ranks."""
    batch_norm_group: PositiveInt = 4
    """Samples that G's batch norms normalise together, raised to a divisor of the batch."""
    micro_batches: PositiveInt | None = None
    """Parts that a step's batch is split into. `none` takes the fewest that fit in memory."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the first weights, the data's order and all noise."""
    device: Literal["auto", "cuda", "mps", "cpu"] = "auto"
    """`auto` takes the first of the others that is present, and the CPU only at `tiny` size."""
    precision: Literal["auto", "float32", "bf16", "fp16"] = "auto"
    """`auto` is bf16 on a CUDA GPU that has it, fp16 on an older one, and float32 elsewhere."""
    compile: bool | None = None
    """Try compiled kernels for G's largest maps. `none` does on CUDA, with 2,000 steps to go."""
    cuda_graph: bool = True
    """Try replaying the step's kernels from CUDA graphs."""
    backend: Literal["ddp", "deepspeed"] = "ddp"
    """How ranks share gradients."""
    zero_stage: Annotated[int, Field(ge=1, le=2)] = 2
    """DeepSpeed's ZeRO stage, 1 or 2."""
    workers: NonNegativeInt | None = None
    """Loader processes for each rank. `none` is up to 8 beside a GPU, and 0 on a CPU."""
    hang_seconds: PositiveFloat = 1200
    """How long ranks wait for one another before the job counts as hung."""
    log_every: PositiveInt = 20
    """Steps between lines of metrics.jsonl."""
    sample_every: NonNegativeInt = 1000
    """Steps between picture grids. 0 draws none."""
    sample_prompts: tuple[str, ...] = Field((), max_length=64)
    """The grids' prompts. The default is eight held-out captions."""
    eval_every: NonNegativeInt = 5000
    """Steps between FID scores. 0 scores none, and so does a run shorter than this."""
    select_on: Literal["val", "test", "last"] = "val"
    """The split whose best checkpoint the run stands for. Without one, it stands for its last."""
    select_metric: RankingMetric = "fid-galip"
    """The metric that decides which checkpoint is best."""
    eval_samples: Annotated[int, Field(ge=2, le=MOST_SAMPLES)] = 30_000
    """Generated pictures in each score."""
    checkpoint_every: PositiveInt = 1000
    """Steps between checkpoints."""
    checkpoint_minutes: PositiveFloat = 15
    """The longest time between checkpoints."""
    keep_checkpoints: PositiveInt = 3
    """How many of the newest checkpoints are kept, besides those that stay for good."""
    milestones: NonNegativeInt = 10
    """How many evenly spaced checkpoints are kept over the whole run."""
    model: ModelConfig = ModelConfig()
    loss: LossConfig = LossConfig()
    optim: OptimConfig = OptimConfig()
    ema: EmaConfig = EmaConfig()
    wandb: WandbConfig = WandbConfig()

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("give either --steps or --epochs")
        return self

    @model_validator(mode="after")
    def _similarity_has_clip(self) -> Self:
        if self.loss.similarity_weight and self.model.text.encoder != "clip":
            raise ValueError("with DAMSM's text, --loss.similarity-weight must be 0")
        return self

    @model_validator(mode="after")
    def _reconstruction_has_codes(self) -> Self:
        if self.loss.reconstruction_weight and self.model.discriminator.reads != "resnet":
            raise ValueError("unless D reads resnet, --loss.reconstruction-weight must be 0")
        return self

    @model_validator(mode="after")
    def _backend_has_precision(self) -> Self:
        if (self.backend, self.precision) == ("deepspeed", "fp16"):
            raise ValueError("--backend deepspeed takes bf16 or float32; use ddp for fp16")
        return self

    @property
    def norm_group(self) -> int:
        """The samples that are normalised together: 1 if G has no batch norm to tie them."""
        if not self.model.generator.has_batch_norms:
            return 1
        sizes = range(min(self.batch_norm_group, self.batch_size), self.batch_size + 1)
        return next(size for size in sizes if self.batch_size % size == 0)

    def micro_batch_counts(self, ranks: int) -> list[int]:
        """The ways to split the batch so that ranks get equal parts and no group is cut."""
        common = gcd(self.batch_size // ranks, self.batch_size // self.norm_group)
        return [count for count in range(1, common + 1) if common % count == 0]

    def samples_at_once(self, ranks: int) -> int:
        """A rank's part of one micro-batch."""
        return self.batch_size // (ranks * (self.micro_batches or 1))

    def groups_span_ranks(self, ranks: int) -> bool:
        return self.samples_at_once(ranks) % self.norm_group > 0

    @property
    def scored_metrics(self) -> list[str]:
        """What training scores. The first ranks its checkpoints."""
        return list(dict.fromkeys([self.select_metric, "fid-galip"]))

    @property
    def needs_gpu(self) -> bool:
        """On a CPU it would take weeks, so it starts there only if the user says so."""
        return self.size != "tiny" and self.steps != 0

    def on_gpus(self) -> Self:
        """For a job that was given GPUs. Without CUDA it must stop, and not crawl on for days."""
        return self.model_copy(update={"device": "cuda"}) if self.device == "auto" else self

    def public(self) -> dict[str, Any]:
        """For a page or a server, and so without the tokens that data's URLs may hold."""
        data = {"data": self.data, "eval_data": self.eval_data}
        return self.model_dump(mode="json") | {k: v and without_query(v) for k, v in data.items()}

    def total_steps(self, train_samples: int) -> int:
        if self.epochs is None:
            return self.steps or 0
        return ceil(self.epochs * train_samples / self.batch_size)


# What defines the experiment, and so cannot change within a run.
EXPERIMENT = (
    *("recipe", "size", "seed", "batch_size", "batch_norm_group"),
    *("model", "loss", "optim", "ema"),
)
