# Without contraction every variant, and every loop in it, rounds alike. The last two flags change
# no value: they let loops with comparisons and square roots vectorise.
cpu_kernel_args = ['-fopenmp-simd', '-ffp-contract=off', '-fno-trapping-math', '-fno-math-errno']

cpu_variants = {'portable': []}
if host_machine.cpu_family() == 'x86_64'
  cpu_variants += {
    'avx2': ['-mavx2'],
    'avx512': ['-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl', '-mprefer-vector-width=512'],
  }
endif

cpu_split_library = static_library(
  'cpu_split',
  'formula_sizes.c',
  'map_sizes.c',
  'split.c',
  include_directories: internal_includes,
)
cpu_kernel_sources = files(
  'activity.c',
  'axes.c',
  'cell.c',
  'formula.c',
  'formula_step.c',
  'formula_tables.c',
  'frame_norm.c',
  'interpreter.c',
  'layout.c',
  'loss.c',
  'map.c',
  'matmul.c',
  'mix.c',
  'norm.c',
  'patch.c',
  'peaks.c',
  'pool.c',
  'recall.c',
  'table.c',
  'update.c',
  'upsample.c',
)
cpu_kernel_libraries = []
foreach isa, isa_args : cpu_variants
  cpu_kernel_libraries += static_library(
    'cpu_' + isa,
    cpu_kernel_sources,
    c_args: [cpu_kernel_args, isa_args, '-DSFIT_ISA=' + isa],
    include_directories: internal_includes,
    link_with: cpu_split_library,
    dependencies: math_dep,
  )
endforeach
subdir('products')
cpu_kernels_dep = declare_dependency(link_with: [cpu_kernel_libraries, cpu_split_library])
