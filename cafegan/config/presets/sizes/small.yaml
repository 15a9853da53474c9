# 128 px, for an evening on a modest GPU.
steps: 60000
batch_size: 32
eval_samples: 10000
model:
  crop_size: 128
  clip:
    image_size: 128
  generator:
    adapter_blocks: 6
    prompt_blocks: [1, 2, 3, 4]
    affine_width: 256
    channels: [256, 256, 128, 64, 32]
    resolutions: [8, 16, 32, 64, 128]
  discriminator:
    project_to: 384
    channels: 256
optim:
  lr_g: 2e-4
ema:
  half_life: 10000
