"""Generate captioned shapes, train a tiny CAFE-GAN on them, score it and draw pictures."""

from argparse import Namespace

import cafegan
from cafegan.cli.arguments import Parser, add_settings, chosen_settings
from cafegan.cli.evaluate import summary
from cafegan.cli.train import train_to_the_end
from cafegan.config.metrics import DEFAULT_METRICS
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

    from cafegan.data.dataset import Dataset
    from cafegan.data.sources.shapes import SCENES, share_with_right_colours
    from cafegan.evaluation.evaluator import Evaluator
    from cafegan.inference.pictures import save_samples
    from cafegan.ranks import Ranks

    model = cafegan.load(config.run, config.device)
    test = Dataset.open(RunFolder(config.run).shapes_folder).split("test")
    ranks = Ranks(model.device)
    evaluator = Evaluator(test, config.model, model.clip, config.eval_samples, 0, ranks)
    print(summary(evaluator.score(model.generator, DEFAULT_METRICS)))

    prompts = [scene.caption for scene in SCENES]
    images = model.generate(prompts, count=PICTURES_OF_EACH)
    print(
        f"Both of the prompt's colours are in {share_with_right_colours(images):.0%} of pictures."
    )
    grid = save_samples(images, prompts, 0, config.run / "pictures")
    print(f"The pictures are in {grid.parent}. Start with {grid}")
