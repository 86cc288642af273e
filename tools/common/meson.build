# jemalloc is the programs' allocator, never the library's. A sanitizer brings its own.
jemalloc_dep = dependency('', required: false)
if get_option('b_sanitize') == 'none'
  jemalloc_dep = dependency('jemalloc')
endif

# The reserve of job.h has room for libraries that take 12 MiB once loaded. Some builds of oneDNN
# and MPI take more. That is measured here and not at run time, so that memplan and every rank plan
# the same figure. Where it cannot be measured, a run finds the excess and plans again; see fit.c.
large_libraries_mib = 0
if not meson.is_cross_build() and get_option('b_sanitize') == 'none'
  footprint = cc.run(
    files('footprint.c'),
    args: '-Wl,--no-as-needed',
    dependencies: [dnnl_dep, openmp_dep, mpi_dep, pmix_dep, codec_deps, jansson_dep, jemalloc_dep],
    name: 'the libraries\' footprint',
  )
  if footprint.compiled() and footprint.stdout().contains('VmRSS:')
    excess_kib = footprint.stdout().split('VmRSS:')[1].split()[0].to_int() - 12 * 1024
    if excess_kib > 0
      large_libraries_mib = (excess_kib + 4095) / 4096 * 4 # so that a few pages seldom matter
    endif
  endif
endif
# This is here so that tools/lint has flags for it.
executable('footprint', 'footprint.c', build_by_default: false)

# Each part of a page becomes a list of bytes that a C file includes.
embedding = {'command': [find_program('embed.sh'), '@INPUT@'], 'capture': true}
frame_page = []
foreach kind, sources : {
  'html': files('page/frame.html'),
  'css': files('page/frame.css'),
  'js': files('page/format.js', 'page/axes.js'),
}
  frame_page += custom_target(input: sources, output: 'frame.' + kind + '.inc', kwargs: embedding)
endforeach

tool_common_library = static_library(
  'tool_common',
  'fit.c',
  'flags.c',
  'gpu_report.c',
  'heap.c',
  'help.c',
  'job.c',
  'launch.c',
  'models.c',
  'page.c',
  'process.c',
  'settings.c',
  'share.c',
  'supervisor.c',
  'text.c',
  frame_page,
  c_args: [
    '-DSFIT_INSTALLED_MODELS="@0@"'.format(from_bindir['datadir'] / 'spikefit' / 'models'),
    '-DSFIT_LARGE_LIBRARIES_MIB=@0@'.format(large_libraries_mib),
    '-DSFIT_MPIRUN="@0@"'.format(mpirun_path),
    '-DSFIT_SANITIZED=@0@'.format((get_option('b_sanitize') != 'none').to_int()),
    '-DSFIT_HAVE_JEMALLOC=@0@'.format(jemalloc_dep.found().to_int()),
  ],
  include_directories: '..',
  dependencies: [spikefit_dep, cores_dep, jemalloc_dep, wording_dep],
)

# Whole, because only jemalloc refers to the settings in heap.c. Headers are "common/<name>.h".
tool_common_dep = declare_dependency(
  link_whole: tool_common_library,
  sources: model_files,
  include_directories: '..',
  dependencies: [spikefit_dep, cores_dep, jemalloc_dep, wording_dep, math_dep],
)
