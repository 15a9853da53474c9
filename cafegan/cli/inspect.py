"""Verify a dataset's shards, describe its pictures and captions, and draw a contact sheet."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from cafegan.cli.arguments import Parser
from cafegan.config.data import location_name
from cafegan.console import say
from cafegan.errors import UserError

SPREAD = "{least:,} to {most:,}, median {median:,}"


def add_arguments(parser: Parser) -> None:
    parser.add_argument("data", help="a prepared dataset, or WebDataset shards")
    parser.add_argument("--out", type=Path, help="the contact sheet [NAME-contact-sheet.png]")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: Namespace) -> None:
    import numpy as np

    from cafegan.data.dataset import Dataset
    from cafegan.data.index import Index
    from cafegan.data.survey import survey

    sheet = arguments.out or Path(f"{location_name(arguments.data)}-contact-sheet.png")
    if sheet.suffix.lower() != ".png":
        raise UserError(f"The contact sheet is a PNG, and --out is {sheet}. End it in .png.")
    dataset = Dataset.open(arguments.data)
    indexes = {name: Index(dataset.split(name, again=True)) for name in dataset.splits}

    from cafegan.inference.pictures import add_png, grid
    from cafegan.models.clip import too_long

    surveys = {name: survey(index, too_long) for name, index in indexes.items()}
    facts = {name: found.facts for name, found in surveys.items()}
    for name in indexes.keys() - {"train"} if "train" in indexes else ():
        leaked = np.isin(indexes[name].photo_ids, indexes["train"].photo_ids)
        facts[name]["also_in_train"] = int(leaked.sum())
    pictures = [picture for found in surveys.values() for picture in found.pictures]
    labels = [f"{name}: {text}" for name, found in surveys.items() for text in found.captions]
    if not pictures:
        raise UserError(f"No picture of {dataset.name} can be decoded. Check how it was made.")
    wanted, sheet = sheet, add_png(grid(pictures, labels), sheet)
    if sheet != wanted:
        say(f"{wanted} is another picture, and is kept.")
    if arguments.json:
        print(json.dumps({"splits": facts, "contact_sheet": str(sheet)}, indent=2))
    else:
        print(*(_summary(*split) for split in facts.items()), sep="\n")
        print(f"Every shard is whole. The contact sheet is {sheet}")


def _summary(name: str, facts: dict[str, Any]) -> str:
    seen = facts["looked_at"]
    lines = [
        f"{name}: {facts['samples']:,} samples, {facts['captions']:,} captions, "
        f"{facts['shards']:,} shard(s), {facts['bytes'] / 1e6:,.1f} MB",
        f"repeated photos: {facts['repeated_photos']:,}",
        *([f"also in train: {facts['also_in_train']:,}"] if "also_in_train" in facts else []),
        f"of {seen['samples']:,} samples with {seen['captions']:,} captions:",
        f"  shorter side: {SPREAD.format(**seen['shorter_side'])} px",
        f"  longer side: {SPREAD.format(**seen['longer_side'])} px",
        f"  under 256 px: {seen['smaller_than_a_crop']:,}",
        f"  undecodable: {len(seen['undecodable']):,} {seen['undecodable'][:5] or ''}".rstrip(),
        f"  words in a caption: {SPREAD.format(**seen['words'])}",
        f"  past CLIP's 77 tokens, and so cut: {seen['past_clip_limit']:,}",
    ]
    return "\n  ".join(lines)
