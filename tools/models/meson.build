# Copied into the build tree too, where the programs find them before they are installed.
model_files = []
foreach model : [
  'dvs-vgg',
  'fashion',
  'fashion-recipe',
  'ms-resnet18',
  'pose',
  'qkformer-384',
  'qkformer-768',
  'sdt-384',
  'sew-resnet34',
  'spikformer-ti',
  'unet',
  'vgg16',
  'vgg16-3b',
  'video-autoencoder',
  'video-autoencoder-spiking',
]
  model_files += import('fs').copyfile(
    model + '.json',
    install: true,
    install_dir: get_option('datadir') / 'spikefit' / 'models',
  )
endforeach
