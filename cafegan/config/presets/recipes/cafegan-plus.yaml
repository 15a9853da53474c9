# What learnt fastest on birds: see docs/results.md.
model:
  generator:
    noise_width: 32
    text_spread: 0.2
    project_text: false
    f_module: false
    up_block: normalised
    up_attention: false
  discriminator:
    reads: resnet
    head_channels: 64
loss:
  penalty_weight: 0
  regulariser_weight: 0
  similarity_weight: 0
  range_weight: 0.3
  mismatch: ranked
  reconstruction_weight: 8
optim:
  orthogonalise: true
