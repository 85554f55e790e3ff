# How earlier releases defined the candidates that have changed since. `run --update-presets` replaces these
# definitions with the template's, and takes any other for the user's own.
siglip2: [{architecture: vit_base_patch16_siglip_224.v2_webli, fit: squash, precision: int8, screen: mobilenet}]
siglip2-dinov2: [{refines: siglip2, architecture: vit_base_patch16_siglip_224.v2_webli, fit: squash, precision: int8, screen: mobilenet, partner: dinov2-b}]
heap: [{architecture: vit_base_patch16_siglip_224.v2_webli, fit: squash, precision: int8, partner: mobilenet}]
logo-cnn: [{architecture: logo-cnn, recipe: scratch, head: hidden, hidden_width: 128, optimizer: adam, learning_rate: 0.001, schedule: plateau, epochs: 15, patience: 5}]
inception-v3: [{architecture: inception_v3.tv_in1k, race: false, recipe: finetune, head: hidden, unfreeze: 18, views: 1, optimizer: adam, learning_rate: 0.0001, schedule: plateau, epochs: 6, frozen_epochs: 2, patience: 3}]
nasnet-large: [{architecture: nasnetalarge.tf_in1k, race: false, recipe: finetune, head: hidden, unfreeze: 32, batch_size: 16, optimizer: adam, learning_rate: 0.0001, schedule: plateau, epochs: 6, frozen_epochs: 2, patience: 3}]
resnet50v2: [{architecture: resnetv2_50.a1h_in1k, race: false, recipe: finetune, head: linear, unfreeze: 13, views: 1, optimizer: adam, learning_rate: 0.0001, schedule: plateau, epochs: 6, frozen_epochs: 2, patience: 3}]
resnet101: [{architecture: resnet101.a1h_in1k, race: false, recipe: finetune, head: linear, unfreeze: 12, views: 1, optimizer: adam, learning_rate: 0.0001, schedule: plateau, epochs: 6, frozen_epochs: 2, patience: 3}]
