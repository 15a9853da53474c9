# DF-GAN+: DF-GAN with twice the convolutions, each after a batch norm.
parts: [dfgan-stem, dfgan-up-blocks, dfgan-discriminator]
model:
  generator:
    up_block: normalised
