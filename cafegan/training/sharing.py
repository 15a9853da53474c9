"""What a number of ranks makes of a batch, in words. Imports no torch."""

from cafegan.config.schema import Config

# With fewer, a GPU mostly reads weights and waits for the other ranks' gradients.
FEWEST_SAMPLES_FOR_A_GPU = 4


def sharing(config: Config, ranks: int, on_gpus: bool) -> str:
    share, group = config.batch_size // ranks, config.norm_group
    text = f"Each of {ranks} rank(s) gets {share} of the batch's {config.batch_size} samples."
    if config.groups_span_ranks(ranks):
        groups = config.batch_size // (group * (config.micro_batches or 1))
        verdict = "more ranks would not help" if ranks > groups else "that is slow"
        return (
            f"{text} Batch norms take groups of {group}, so ranks wait for one another in each of "
            f"them, and {verdict}. Use {max(1, groups)} rank(s) or a divisor of "
            "that, or raise --batch-size."
        )
    if on_gpus and (share < 2 * FEWEST_SAMPLES_FOR_A_GPU or share < 2 * group):
        return f"{text} More GPUs would not help, unless you raise --batch-size too."
    return text
