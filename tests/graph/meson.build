test(
  'graph',
  executable(
    'graph_test',
    'equations_test.cpp',
    'graph_test.cpp',
    'neurons_test.cpp',
    'remarks_test.cpp',
    dependencies: [test_dep, graph_dep],
    override_options: test_options,
  ),
  protocol: 'gtest',
)
