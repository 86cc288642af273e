# Part of the C library, unless libiconv's header hides it, as in a conda environment.
iconv_dep = dependency('iconv')

graph_library = static_library(
  'graph',
  'audit.c',
  'axis_layers.c',
  'builder.c',
  'compare.c',
  'equation_layers.c',
  'equation_parameters.c',
  'fields.c',
  'frame_layers.c',
  'input.c',
  'layer_names.c',
  'layers.c',
  'loss.c',
  'model.c',
  'network.c',
  'neurons.c',
  'optimizer.c',
  'outputs.c',
  'override.c',
  'patterns.c',
  'plain_layers.c',
  'recipe.c',
  'recurrence.c',
  'shapes.c',
  'source.c',
  'tensors.c',
  'weighted_layers.c',
  'written_neurons.c',
  dependencies: [equations_dep, iconv_dep, jansson_dep, math_dep],
)
graph_dep = declare_dependency(link_with: graph_library, dependencies: equations_dep)
layer_libraries += graph_library
