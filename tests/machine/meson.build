machine_test = executable(
  'machine_test',
  'budget_test.cpp',
  'threads_test.cpp',
  cpp_args: [
    '-DSFIT_PROGRAM="@0@"'.format(find_program('env').full_path()),
    '-DSFIT_SPIKEFIT="@0@"'.format(spikefit_program.full_path()),
    '-DSFIT_MEMPLAN="@0@"'.format(memplan_program.full_path()),
    '-DSFIT_BALLAST="@0@"'.format(meson.current_build_dir() / 'libballast.so'),
    '-DSFIT_SANITIZED=@0@'.format((get_option('b_sanitize') != 'none').to_int()),
  ],
  dependencies: [test_dep, jansson_dep, device_dep, spikefit_dep, dependency('openmp')],
  override_options: test_options,
)
ballast = shared_module('ballast', 'ballast.c')

foreach name, choice : {'machine': ['-Slow*', []], 'machine-slow': ['Slow*', 'slow']}
  test(
    name,
    machine_test,
    args: '--gtest_filter=' + choice[0],
    suite: choice[1],
    depends: [ballast, memplan_program, spikefit_program],
    protocol: 'gtest',
    timeout: 600,
  )
endforeach

test(
  'slurm',
  find_program('slurm'),
  args: [spikefit_program, mpirun_path],
  suite: 'slow',
  timeout: 600,
)
