# CAFE-GAN's F-module, with the up blocks, discriminator and losses that learnt fastest on birds.
model:
  generator:
    text_spread: 0.3
    up_block: normalised
    up_attention: false
  discriminator:
    reads: resnet
    head_channels: 64
loss:
  penalty_weight: 0
  regulariser_weight: 0
  mismatch: ranked
  energy_weight: 2
  shift: 0.125
