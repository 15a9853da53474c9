# DF-GAN's up blocks and its way of sampling, in place of the G-module.
model:
  generator:
    channels: [256, 256, 256, 128, 64, 32]
    resolutions: [8, 16, 32, 64, 128, 256]
    up_attention: false
    tanh: true
    truncation: 0.88
