# CAFE-GAN's table 3: DF-GAN with the F-module.
parts: [dfgan-up-blocks, dfgan-discriminator]
