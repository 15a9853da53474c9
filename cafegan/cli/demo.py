"""Generate captioned shapes, train a tiny CAFE-GAN on them, score it and draw pictures."""

from argparse import Namespace

import cafegan
from cafegan.cli.arguments import Parser, add_settings, chosen_settings
from cafegan.cli.evaluate import summary
from cafegan.cli.train import train_to_the_end
from cafegan.config.evaluation import EvaluationRequest
from cafegan.errors import UserError
from cafegan.runs.folder import RunFolder
from cafegan.runs.settings import settings_for_run

PICTURES_OF_EACH = 2


def add_arguments(parser: Parser) -> None:
    add_settings(parser)


def run(arguments: Namespace) -> None:
    config = settings_for_run(chosen_settings(arguments))
    if config.data:
        raise UserError(f"The demo makes its own data. For {config.data}, use `cafegan train`.")
    train_to_the_end(config)

    from cafegan.data.sources.shapes import SCENES, share_with_right_colours
    from cafegan.devices import pick_device
    from cafegan.evaluation.job import Job
    from cafegan.inference.pictures import save_samples
    from cafegan.ranks import Ranks

    request = EvaluationRequest(str(config.run), str(RunFolder(config.run).shapes_folder))
    print(summary(Job(request, Ranks(pick_device(config.device))).run()))

    prompts = [scene.caption for scene in SCENES]
    images = cafegan.load(config.run, config.device).generate(prompts, count=PICTURES_OF_EACH)
    print(
        f"Both of the prompt's colours are in {share_with_right_colours(images):.0%} of pictures."
    )
    grid = save_samples(images, prompts, PICTURES_OF_EACH, config.run / "pictures")
    print(f"The pictures are in {grid.parent}. Start with {grid}")
