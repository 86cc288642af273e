weights_test = executable(
  'weights_test',
  'weights_test.cpp',
  dependencies: [test_dep, train_dep],
  override_options: test_options,
)
test('weights', weights_test, protocol: 'gtest', env: {'OMP_WAIT_POLICY': 'passive'})
