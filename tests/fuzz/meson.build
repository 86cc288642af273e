zlib_dep = dependency('zlib')

fuzz_targets = static_library(
  'fuzz_targets',
  'targets.cpp',
  dependencies: [test_dep.partial_dependency(compile_args: true, includes: true), spikefit_dep, zlib_dep],
  override_options: test_options,
)

corpus_test = executable(
  'corpus_test',
  'corpus_test.cpp',
  link_with: fuzz_targets,
  dependencies: test_dep,
  override_options: test_options,
)
test('fuzz-corpus', corpus_test, protocol: 'gtest', timeout: 120)

# Only tools/fuzz builds this: it needs Clang, and a library with libFuzzer's counters.
executable(
  'fuzzer',
  'fuzzer.cpp',
  link_with: fuzz_targets,
  include_directories: internal_includes,
  link_args: '-fsanitize=fuzzer',
  build_by_default: false,
)
