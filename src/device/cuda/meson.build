# Planning for a GPU needs no CUDA.
cuda_planning_sources = files('cards.c', 'costs.c', 'presence.c', 'copies.c')

# All the rest but the loader, which tests replace with one of their own.
cuda_runtime_sources = files(
  'budget.c',
  'choice.c',
  'convolution.c',
  'dnn.c',
  'graph.c',
  'inspect.c',
  'linear.c',
  'meter.c',
  'queue.c',
  'rehearsal.c',
  'graph_cache.c',
  'runtime.c',
  'slab.c',
  'switches.c',
)

device_sources += cuda_planning_sources
if cuda_found
  cuda_backend_library = static_library(
    'cuda_backend',
    cuda_runtime_sources,
    'loader.c',
    c_args: '-DSFIT_CUDA_LIBRARY_FOLDER="@0@"'.format(cuda_library_folder),
    dependencies: [base_dep, cuda_headers_dep, cuda_kernels_dep],
  )
  device_dependencies += declare_dependency(link_with: cuda_backend_library)
else
  device_sources += files('unbuilt.c')
endif
