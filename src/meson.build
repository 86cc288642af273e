# One library a layer. Each declares `<layer>_dep` on top of the layers below it and adds itself
# to `layer_libraries`, from which libspikefit is made. `base` has been built before memplan/.
subdir('equations')
subdir('graph')
subdir('device')
subdir('compile')
subdir('report')
subdir('comm')
subdir('data')
subdir('weights')
subdir('train')

# The soname changes only if a program built against an earlier release would break.
libspikefit = shared_library(
  'spikefit',
  link_whole: layer_libraries,
  version: meson.project_version(),
  soversion: 0,
  install: true,
)
libspikefit_static = static_library('spikefit', link_whole: layer_libraries, install: true)
install_headers('spikefit.h')

spikefit_dep = declare_dependency(link_with: libspikefit, include_directories: '.')
meson.override_dependency('spikefit', spikefit_dep, static: false)
meson.override_dependency(
  'spikefit',
  declare_dependency(link_with: libspikefit_static, include_directories: '.'),
  static: true,
)

import('pkgconfig').generate(
  libspikefit,
  description: 'Train spiking networks inside a memory budget',
  libraries_private: [
    iconv_dep,
    jansson_dep,
    codec_deps,
    dnnl_dep,
    '-fopenmp',
    mpi_dep,
    pmix_dep,
    cuda_found ? cuda_runtime_deps : [],
    threads_dep,
    math_dep,
  ],
)
