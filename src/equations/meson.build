equations_library = static_library(
  'equations',
  'assembler.c',
  'derivative.c',
  'equations.c',
  'functions.c',
  'parser.c',
  'ranges.c',
  'terms.c',
  c_args: '-ffp-contract=off', # ranges and constants round as the kernels do
  dependencies: [base_dep, math_dep],
)
equations_dep = declare_dependency(link_with: equations_library, dependencies: base_dep)
layer_libraries += equations_library
