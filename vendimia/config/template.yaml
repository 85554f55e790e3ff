# Every setting of this workspace; Vendimia's docs/settings.md explains them.
version: 1
seed: 0

# For data sets that have no `budget` of their own.
budgets: {best: 55m}

datasets: {}

# A data set trains the candidates of its preset, or those in its `only`.
# Any timm model, or torchvision:NAME, is one more line, such as
#   convnext: {architecture: convnext_tiny.fb_in22k, presets: [default]}
candidates:
  mobilenet: {architecture: mobilenetv3_large_100.ra_in1k, pooling: stages, presets: [quick, default, best]}
  # The screen answers what it is sure of, and passes the rest on. It trains alone only if a budget allows no more.
  siglip2: {architecture: vit_base_patch16_siglip_224.v2_webli, fit: squash, pooling: layers, precision: int8, screen: mobilenet, presets: [default, best]}

  # Tried only when the candidate that they refine leads the race. Under a budget, the first ones come first.
  siglip2-dinov2: {refines: siglip2, architecture: vit_base_patch16_siglip_224.v2_webli, fit: squash, pooling: layers, precision: int8, screen: mobilenet, partner: dinov2-b, presets: [best]}
  siglip2-tuned: {refines: siglip2, architecture: vit_base_patch16_siglip_224.v2_webli, fit: squash, precision: int8, screen: mobilenet, partner: dinov2-b, recipe: finetune, head: kernel, unfreeze: 20, views: 2, epochs: 6, frozen_epochs: 1, learning_rate: 0.0001, head_rate_factor: 20, presets: [best]}

  # For a data set that starts from the names of its classes, whatever its preset.
  heap: {architecture: vit_base_patch16_siglip_224.v2_webli, fit: squash, pooling: layers, precision: int8}

  # In no preset, for `only`.
  dinov2-b: {architecture: vit_base_patch14_dinov2.lvd142m, size: 224, precision: int8}
  dinov2: {architecture: vit_small_patch14_dinov2.lvd142m, size: 224, pooling: both, precision: int8}
  clip: {architecture: vit_base_patch32_clip_quickgelu_224.openai, precision: int8}
  mobilenet-320: {refines: mobilenet, architecture: mobilenetv3_large_100.ra_in1k, size: 320, pooling: stages}
  mobilenet-tuned: {refines: mobilenet, architecture: mobilenetv3_large_100.ra_in1k, recipe: finetune, head: kernel, unfreeze: 19, views: 2, epochs: 6, frozen_epochs: 1}
  dinov2-views: {refines: dinov2, architecture: vit_small_patch14_dinov2.lvd142m, size: 224, pooling: both, precision: int8, views: 1}
  dinov2-336: {refines: dinov2, architecture: vit_small_patch14_dinov2.lvd142m, size: 336, pooling: both, precision: int8}
  dinov2-tuned: {refines: dinov2, architecture: vit_small_patch14_dinov2.lvd142m, size: 224, pooling: both, precision: int8, recipe: finetune, head: kernel, unfreeze: 9, views: 1, epochs: 4, frozen_epochs: 1, learning_rate: 0.0001}
  clip-b16: {refines: clip, architecture: vit_base_patch16_clip_quickgelu_224.openai, precision: int8}
  clip-b16-crop: {refines: clip, architecture: vit_base_patch16_clip_quickgelu_224.openai, fit: crop, precision: int8}
  clip-l14: {refines: clip, architecture: vit_large_patch14_clip_quickgelu_224.openai, precision: int8}

  # The grape study (de la Iglesia López, 2023), as it specifies them.
  googlenet:
    architecture: torchvision:googlenet
    presets: [grape-study]
    race: false
    recipe: finetune
    head_rate_factor: 10
    optimizer: momentum
    learning_rate: 0.0003
    schedule: constant
    epochs: 2
    augment: false
    oversample: false
  resnet50:
    architecture: resnet50.tv_in1k
    presets: [grape-study]
    race: false
    recipe: finetune
    head_rate_factor: 10
    optimizer: momentum
    learning_rate: 0.0003
    schedule: constant
    epochs: 2
    augment: false
    oversample: false
  grape-cnn:
    architecture: grape-cnn
    presets: [grape-study]
    recipe: scratch
    optimizer: momentum
    learning_rate: 0.0003
    schedule: constant
    epochs: 2
    augment: false
    oversample: false

  # The logo study (Santos Mena, 2021). It names the methods; the numbers are ours.
  logo-cnn:
    architecture: logo-cnn
    presets: [logo-study]
    recipe: scratch
    head: hidden
    hidden_width: 128
    optimizer: adam
    learning_rate: 0.001
    schedule: plateau
    epochs: 15
    patience: 5
    oversample: false
  inception-v3:
    architecture: inception_v3.tv_in1k
    presets: [logo-study]
    race: false
    recipe: finetune
    head: hidden
    unfreeze: 18
    views: 1
    optimizer: adam
    learning_rate: 0.0001
    schedule: plateau
    epochs: 6
    frozen_epochs: 2
    patience: 3
    oversample: false
  nasnet-large:
    architecture: nasnetalarge.tf_in1k
    presets: [logo-study]
    race: false
    recipe: finetune
    head: hidden
    unfreeze: 32
    batch_size: 16
    optimizer: adam
    learning_rate: 0.0001
    schedule: plateau
    epochs: 6
    frozen_epochs: 2
    patience: 3
    oversample: false
  resnet50v2:
    architecture: resnetv2_50.a1h_in1k
    presets: [logo-study]
    race: false
    recipe: finetune
    head: linear
    unfreeze: 13
    views: 1
    optimizer: adam
    learning_rate: 0.0001
    schedule: plateau
    epochs: 6
    frozen_epochs: 2
    patience: 3
    oversample: false
  resnet101:
    architecture: resnet101.a1h_in1k
    presets: [logo-study]
    race: false
    recipe: finetune
    head: linear
    unfreeze: 12
    views: 1
    optimizer: adam
    learning_rate: 0.0001
    schedule: plateau
    epochs: 6
    frozen_epochs: 2
    patience: 3
    oversample: false
