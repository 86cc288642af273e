cpu_divide_library = static_library(
  'cpu_divide',
  'divide.c',
  include_directories: internal_includes,
  link_with: cpu_split_library,
)
cpu_kernel_libraries += cpu_divide_library
cpu_product_sources = files(
  'gemm.c',
  'groups.c',
  'lists.c',
  'masks.c',
  'patches.c',
  'resident.c',
  'spikes.c',
  'table.c',
  'winograd.c',
)
foreach isa, isa_args : cpu_variants
  cpu_kernel_libraries += static_library(
    'cpu_products_' + isa,
    cpu_product_sources,
    c_args: [
      cpu_kernel_args,
      isa_args,
      isa == 'portable' ? [] : ['-mfma', '-mbmi', '-mbmi2', '-mpopcnt'],
      '-DSFIT_ISA=' + isa,
    ],
    include_directories: internal_includes,
    link_with: cpu_divide_library,
  )
endforeach
