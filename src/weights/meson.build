weights_library = static_library(
  'weights',
  'choice.c',
  'pickle.c',
  'tensor_list.c',
  'torch_file.c',
  'torch_storages.c',
  'torch_tensors.c',
  'values.c',
  'weights.c',
  dependencies: [data_dep, graph_dep, jansson_dep, dependency('zlib')],
)
weights_dep = declare_dependency(link_with: weights_library, dependencies: [data_dep, graph_dep])
layer_libraries += weights_library
