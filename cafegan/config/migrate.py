"""Settings that an earlier release stored, as this release spells them."""

from cafegan.config.settings import Settings


def migrated(stored: Settings) -> Settings:
    """`stored` is a run's or a checkpoint's whole config."""
    if "batch_norm_group" in stored or "batch_size" not in stored:
        return stored
    stored = with_old_colours(stored)
    # Version 1 normalised each micro-batch as one group, over all ranks.
    batch, parts = (str(stored.get(name) or 1) for name in ("batch_size", "micro_batches"))
    if not (batch.isdigit() and parts.isdigit() and int(parts)):
        return stored  # Validation names what is wrong.
    return stored | {"batch_norm_group": int(batch) // int(parts)}


def with_old_colours(stored: Settings) -> Settings:
    """Version 1 ignored the one CLIP that has colour statistics of its own."""
    clip = [stored.get(f"model.clip.{name}") for name in ("name", "pretrained", "preprocessing")]
    own = clip == ["ViT-L-14", "laion2b_s32b_b82k", "clip"]
    return stored | {"model.clip.preprocessing": "openai"} if own else stored
