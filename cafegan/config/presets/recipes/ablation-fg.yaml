# CAFE-GAN's table 3: DF-GAN with the F-module and the G-module.
parts: [dfgan-discriminator]
