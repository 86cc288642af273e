data_test = executable(
  'data_test',
  'arrays_test.cpp',
  'dataset_test.cpp',
  'files_test.cpp',
  'frames_test.cpp',
  'layouts_test.cpp',
  'limits_test.cpp',
  'masks_test.cpp',
  'samples_test.cpp',
  dependencies: [test_dep, data_dep, codec_deps, threads_dep],
  override_options: test_options,
)
test('data', data_test, args: '--gtest_filter=-*.Slowly*', protocol: 'gtest', timeout: 120)
test(
  'data-slow',
  data_test,
  args: '--gtest_filter=*.Slowly*',
  protocol: 'gtest',
  suite: 'slow',
  timeout: 1200,
)
