/* tools/gpu-pack includes this in every test, so that the fixtures are found wherever the sources
 * are copied to. tools/gpu-check runs the tests in the top folder. */
#undef SFIT_SOURCE_DIR
#define SFIT_SOURCE_DIR "."
