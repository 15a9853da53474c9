# 64 px, for minutes on a laptop's CPU.
steps: 3000
batch_size: 16
sample_every: 250
checkpoint_every: 250
eval_every: 1000
eval_samples: 1000
model:
  crop_size: 64
  clip:
    image_size: 64
  generator:
    adapter_blocks: 2
    prompt_blocks: [1]
    affine_width: 128
    channels: [128, 64, 32, 16, 16]
    resolutions: [4, 8, 16, 32, 64]
  discriminator:
    taps: [0, 1, 2]
    project_to: 128
    channels: 128
loss:
  regulariser_weight: 0
  similarity_weight: 0
  range_weight: 0.3
optim:
  lr_g: 5e-4
  lr_d: 1e-3
ema:
  half_life: 1600
  ramp: 0.03
  calibration_samples: 128
