"""A run from start to stop: taking its folder, assembling its parts and saying how it ended."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import torch

from cafegan.config.schema import Config
from cafegan.console import bar, say, track
from cafegan.data.captions import CaptionCache, Embeddings, Encode
from cafegan.data.loader import Batches
from cafegan.devices import tensor_float32
from cafegan.errors import CafeganError, DivergedError, UserError
from cafegan.evaluation.passes import InterruptedScoringError, Passes
from cafegan.models.networks import build_generator
from cafegan.models.text import TextEncoder
from cafegan.ranks import Ranks
from cafegan.runs.folder import RunFolder
from cafegan.signals import StopRequest
from cafegan.training.agreement import check_averaging
from cafegan.training.average import Average
from cafegan.training.inputs import Inputs, open_inputs, starting_checkpoint, starting_model
from cafegan.training.loop import Loop
from cafegan.training.machine import fit_to_machine, join, loader_workers
from cafegan.training.measuring import measure_data
from cafegan.training.origin import Origin
from cafegan.training.progress import Progress
from cafegan.training.reporting import refresh_report
from cafegan.training.review import Review
from cafegan.training.saving import Saver
from cafegan.training.setup import Setup
from cafegan.training.sharing import sharing
from cafegan.training.step import Step
from cafegan.training.tracking import Tracker
from cafegan.training.trials import Trials


@dataclass(frozen=True)
class Outcome:
    step: int
    """The run's step, which is saved."""
    finished: bool
    """False if a signal stopped the run first."""


def train(config: Config, stop: StopRequest, in_job: bool = False, lock: bool = True) -> Outcome:
    """Start or resume a run. Every rank calls this, and all return together."""
    ranks = join(config)
    outcome = train_on(ranks, config, stop, in_job, lock)
    ranks.leave()
    return outcome


def train_on(
    ranks: Ranks, config: Config, stop: StopRequest, in_job: bool = False, lock: bool = True
) -> Outcome:
    run = RunFolder(config.run)
    with ExitStack() as held:
        inputs = ranks.on_main(lambda: open_inputs(config, ranks.count), slow=True)
        if lock:
            ranks.on_main(lambda: held.enter_context(run.hold()))
        checkpoint = ranks.on_main(lambda: starting_checkpoint(config, inputs))
        origin = Origin.read(checkpoint, ranks.on_main(lambda: starting_model(config, checkpoint)))
        about = {"total_steps": inputs.total_steps, "in_job": in_job}
        with _failures_recorded(run, ranks), tensor_float32(True):
            ranks.on_main(lambda: run.set_state("starting", **about))
            outcome = _train(config, inputs, origin, ranks, stop, held)
        ranks.on_main(
            lambda: run.set_state("finished" if outcome.finished else "stopped", step=outcome.step)
        )
        ranks.on_main(lambda: refresh_report(run))
    return outcome


def _train(
    config: Config,
    inputs: Inputs,
    origin: Origin,
    ranks: Ranks,
    stop: StopRequest,
    held: ExitStack,
) -> Outcome:
    run, total = RunFolder(config.run), inputs.total_steps
    steps = range(origin.step, total)
    setup = Setup.load(config, inputs, origin, ranks.device)
    networks, encode = setup.networks, partial(_embeddings, setup.encoder)
    captions = CaptionCache(setup.train, f"{setup.encoder.identity} {_rounding(ranks)}", encode)
    captions.overflow_to(run.caption_folder, networks.generator.text_width)
    if not _encode_captions(captions, encode, ranks, stop):
        return Outcome(steps.start, finished=False)

    asked = config
    config = ranks.on_main(lambda: fit_to_machine(asked, networks, ranks))
    check_averaging(config, ranks)
    # The average has a ViT of its own, which stays in float32.
    averaged = build_generator(config.model, setup.clip, setup.clip.vision()).to(ranks.device)
    average = Average(averaged, config, captions)
    origin.initialise(networks, config)
    if origin.checkpoint is None:
        measure_data(networks, captions, config, ranks)
    step = Step(networks, config, ranks)
    origin.restore(step, average)
    # The next start may be on another machine, which then chooses its own micro-batches.
    ranks.on_main(
        lambda: run.write_config(asked.model_copy(update={"precision": config.precision}))
    )
    ranks.on_main(lambda: run.rewind(steps.start))
    say(
        f"Training {config.recipe} ({config.size}) in {config.run}: steps {steps.start} to {total},"
        f" batch {config.batch_size}, {config.precision}, {ranks.count} x {ranks.device.type}."
    )
    if ranks.count > 1:
        say(sharing(config, ranks.count, on_gpus=ranks.device.type == "cuda"))

    saver = Saver(config, inputs.train, setup.companions, writes=ranks.is_main)
    tracker = Tracker(config, ranks.on_main(lambda: run.state()["id"]), enabled=ranks.is_main)
    passes, shown_on = Passes.on(ranks, None, lambda: bool(stop)), setup.test or setup.train
    review = Review(config, total, passes, setup.encoder, shown_on, inputs.scored, tracker)
    batches = Batches(captions, config, ranks.index, ranks.count)
    stream = batches.stream(steps, loader_workers(config, ranks.device), ranks.device)
    trials = Trials(step, len(steps))
    held.enter_context(tracker.finishing())  # After the outcome is on disk: it can take a while.
    with bar("Training", total, steps.start) as shown:
        sizes = config.batch_size, inputs.train.samples
        progress = Progress(run, tracker, shown, steps, *sizes, writes=ranks.is_main)
        loop = Loop(
            config, ranks, step, trials, average, saver, review, progress, stop, steps.start
        )
        stop.work_to_save = True
        if total == 0 and not origin.checkpoint:  # `--steps 0` asks for the untrained model.
            loop.save()
        finished = False
        try:
            finished = loop.run(stream, total)
        except InterruptedScoringError:
            pass
        finally:
            stream.close()
            progress.settle()
            saver.settle()
        ranks.on_main(saver.wait)
    if finished:
        ranks.on_main(saver.checkpoint(total).keep)
    return Outcome(loop.done, finished)


def _rounding(ranks: Ranks) -> str:
    """What decides an embedding's last bits. The weights must not show who filled the cache."""
    chip = ranks.device.type
    if chip == "cuda":
        chip = torch.cuda.get_device_name(ranks.device)
    elif chip == "cpu":
        chip = f"{torch.backends.cpu.get_cpu_capability()} x {torch.get_num_threads()}"
        chip += "" if torch.backends.mkldnn.enabled else " without oneDNN"
    return f"{chip} {torch.__version__}"


@tensor_float32(False)
def _embeddings(encoder: TextEncoder, captions: list[str]) -> Embeddings:
    return encoder.encode(captions).numpy()


def _encode_captions(
    captions: CaptionCache, encode: Encode, ranks: Ranks, stop: StopRequest
) -> bool:
    """Ranks share the shards. False if a signal came first; finished shards are kept."""
    shards = len(captions.index.shard_sizes)
    if not ranks.any(bool(captions.missing_shards()))[0]:
        return True

    def fill(shard: int) -> None:
        if shard < shards and not captions.has(shard):
            captions.fill(shard, encode)

    for first in track(range(0, shards, ranks.count), "Encoding captions, once"):
        fill(first + ranks.index)
        if ranks.any(bool(stop))[0]:
            return False
    for shard in captions.missing_shards():  # Nodes that share no cache each need all of it.
        fill(shard)
    return True


@contextmanager
def _failures_recorded(run: RunFolder, ranks: Ranks) -> Iterator[None]:
    try:
        try:
            yield
        except torch.OutOfMemoryError:
            raise UserError(
                "The GPU ran out of memory. Run the same command with more --micro-batches. "
                "One batch-norm group must fit, so a new run may need a lower --batch-norm-group."
            ) from None
    except Exception as error:
        if ranks.is_main:
            final = isinstance(error, UserError | DivergedError)  # A restart would repeat these.
            with suppress(OSError):  # The failure may be a full disk.
                cause = str(error) if isinstance(error, CafeganError) else repr(error)
                run.set_state("failed", cause=cause, final=final)
                refresh_report(run)
        raise
