# CAFE-GAN's table 4: CLIP's text embedding as it is, and through a trainable projection.
recipe: cafegan
rows:
  frozen:
    model.generator.project_text: false
  projected:
    model.generator.project_text: true
metrics: [fid-galip, r-precision, clipsim]
