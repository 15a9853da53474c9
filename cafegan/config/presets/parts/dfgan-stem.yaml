# DF-GAN's first layer, in place of the F-module, its ViT adapter and the text's projection.
model:
  generator:
    f_module: false
    project_text: false
    text_in_stem: false
