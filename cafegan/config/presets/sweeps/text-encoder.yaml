# DF-GAN+'s table 1: both generators with both text encoders.
# DAMSM needs --model.text.weights and --model.text.vocabulary, which the CLIP rows ignore.
recipe: [dfgan, dfgan-plus]
model.text.encoder: [damsm, clip]
metrics: [fid-galip]
