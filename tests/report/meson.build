report_test = executable(
  'report_test',
  'library_test.cpp',
  'report_test.cpp',
  cpp_args: [
    '-DMEMPLAN="@0@"'.format(memplan_program.full_path()),
    '-DSFIT_PROGRAM="@0@"'.format(spikefit_program.full_path()),
  ],
  dependencies: [test_dep, jansson_dep, spikefit_dep],
  override_options: test_options,
)
test(
  'report',
  report_test,
  args: '--gtest_filter=-Browser.*',
  depends: [memplan_program, spikefit_program],
  protocol: 'gtest',
  timeout: 300,
)
test(
  'report in a browser',
  report_test,
  args: '--gtest_filter=Browser.*',
  depends: [memplan_program, spikefit_program],
  protocol: 'gtest',
  suite: 'slow',
  timeout: 300,
)
