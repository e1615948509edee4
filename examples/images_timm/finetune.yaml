# Fine-tunes timm's ImageNet ResNet-18 on a folder that has a folder of images for each class:
#   pip install '.[torch]' timm
#   mlrun train conf=examples/images_timm/finetune.yaml data.path=photos
data:
  name: images
  size: 224
  mean: [0.485, 0.456, 0.406] # as the weights were trained
  std: [0.229, 0.224, 0.225]
  augment: [crop, flip]
model:
  _target_: timm.create_model
  model_name: resnet18.a1_in1k
  pretrained: true
  num_classes: ${data:num_outputs}
optimizer:
  name: adamw
  lr: 5e-4
  groups:
    - {match: "fc.*", lr_scale: 10} # the new last layer starts from nothing
trainer: {epochs: 5, batch_size: 16}
