# Like `parity_dep`, `choices_dep` brings no spikefit of its own.
choices_dep = declare_dependency(
  link_with: static_library(
    'choices',
    'choices.cpp',
    'passes.cpp',
    'random_model.cpp',
    dependencies: test_dep,
    override_options: test_options,
  ),
  dependencies: parity_dep,
)

net_test = executable(
  'net_test',
  'api_test.cpp',
  'embedding_test.cpp',
  'equations_test.cpp',
  'exactness_test.cpp',
  'installed_test.cpp',
  'passes_test.cpp',
  'planning_test.cpp',
  'recipe_test.cpp',
  'sequences_test.cpp',
  'tied_test.cpp',
  'tokens_test.cpp',
  dependencies: [choices_dep, train_dep],
  link_args: '-Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc',
  override_options: test_options,
)
test('net', net_test, env: {'OMP_WAIT_POLICY': 'passive'}, protocol: 'gtest', timeout: 600)
