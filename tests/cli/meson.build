slow_disk = shared_module('slow_disk', 'slow_disk.c')

cli_test = executable(
  'cli_test',
  'cli_test.cpp',
  'figures_test.cpp',
  'ranks_test.cpp',
  'recipe_test.cpp',
  'resume_test.cpp',
  'runs_test.cpp',
  'seeing_test.cpp',
  cpp_args: [
    '-DSFIT_PROGRAM="@0@"'.format(spikefit_program.full_path()),
    '-DSFIT_MPIRUN="@0@"'.format(mpirun_path),
    '-DSFIT_SLOW_DISK="@0@"'.format(slow_disk.full_path()),
    '-DSFIT_FIXTURES="@0@"'.format(meson.current_source_dir() / 'fixtures'),
  ],
  dependencies: [test_dep, jansson_dep, dependency('zlib')],
  override_options: test_options,
)

foreach name, choice : {'cli': ['-Slow*', []], 'cli-slow': ['Slow*', 'slow']}
  test(
    name,
    cli_test,
    args: '--gtest_filter=' + choice[0],
    suite: choice[1],
    depends: [spikefit_program, slow_disk],
    protocol: 'gtest',
    timeout: 300,
  )
endforeach
