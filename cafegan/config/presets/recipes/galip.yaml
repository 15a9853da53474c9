# GALIP (Tao et al., CVPR 2023), as its public code trains it.
model:
  clip:
    preprocessing: galip
  generator:
    project_text: false
    text_in_stem: false
    fusion_attention: false
    up_attention: false
  discriminator:
    taps: [1, 4, 8]
loss:
  penalty_norm: joint
  regulariser_weight: 0
