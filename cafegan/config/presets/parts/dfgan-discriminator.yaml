# DF-GAN's discriminator and losses, in place of the multi-scale one on CLIP's features.
model:
  discriminator:
    reads: pixels
    channels: 256
    head_channels: 64
loss:
  penalty_norm: joint
  regulariser_weight: 0
  similarity_weight: 0
