# jemalloc is the programs' allocator, never the library's. A sanitizer brings its own.
jemalloc_dep = dependency('', required: false)
if get_option('b_sanitize') == 'none'
  jemalloc_dep = dependency('jemalloc')
endif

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
