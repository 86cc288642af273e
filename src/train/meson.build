train_dependencies = [compile_dep, comm_dep, data_dep, weights_dep, jansson_dep, dependency('zlib')]
train_library = static_library(
  'train',
  'agreement.c',
  'batch.c',
  'cancel.c',
  'checkpoint_read.c',
  'checkpoint_write.c',
  'executor.c',
  'figures.c',
  'initial_weights.c',
  'labels.c',
  'net.c',
  'operands.c',
  'own_loss.c',
  'passes.c',
  'readiness.c',
  'results.c',
  'state_dict.c',
  'step.c',
  'stream.c',
  'tensors.c',
  'weights_file.c',
  dependencies: train_dependencies,
)
train_dep = declare_dependency(link_with: train_library, dependencies: train_dependencies)
layer_libraries += train_library
