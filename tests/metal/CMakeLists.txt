# Apple's GPU, on a machine that has none.
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" OR CMAKE_CROSSCOMPILING)
  return()
endif()

# Preloaded, it answers to the framework's path, so the library needs no hook for tests.
file(GLOB stand_in_sources CONFIGURE_DEPENDS stand_in/*.cpp)
add_library(metal_stand_in SHARED ${stand_in_sources})
set_target_properties(metal_stand_in PROPERTIES NO_SONAME ON)
target_link_options(metal_stand_in PRIVATE LINKER:-soname,/System/Library/Frameworks/Metal.framework/Metal)
target_include_directories(metal_stand_in PRIVATE "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/include")
target_link_libraries(metal_stand_in PRIVATE ${CMAKE_DL_LIBS})
target_compile_options(metal_stand_in PRIVATE -O2 -fopenmp-simd -fno-builtin-memcpy -fno-semantic-interposition)

# Shaders and sanitizers come from GCC, whichever compiler builds the rest.
find_program(MATMUX_GXX g++ REQUIRED)
target_compile_definitions(metal_stand_in PRIVATE STAND_IN_COMPILER="${MATMUX_GXX}"
                                                  STAND_IN_HEADERS="${CMAKE_CURRENT_SOURCE_DIR}/stand_in/include")

add_executable(metal_tests metal_test.cpp)
target_compile_options(metal_tests PRIVATE -O0)
target_link_libraries(metal_tests PRIVATE matmux_tools GTest::gmock GTest::gtest_main)

# Only the shaders are instrumented, so nothing else is built twice. One process runs many cases, since it
# compiles each shader once.
function(add_metal_test name sanitizer program filter)
  execute_process(COMMAND ${MATMUX_GXX} -print-file-name=lib${sanitizer}.so OUTPUT_VARIABLE runtime
                  OUTPUT_STRIP_TRAILING_WHITESPACE)
  add_test(NAME metal_${name}_${sanitizer} COMMAND ${program} --gtest_filter=${filter})
  set(environment "LD_PRELOAD=${runtime}:$<TARGET_FILE:metal_stand_in>" MATMUX_TEST_ON_A_MODEL=1
                  TSAN_OPTIONS=halt_on_error=1 OMP_NUM_THREADS=1)
  set_tests_properties(metal_${name}_${sanitizer} PROPERTIES LABELS metal TIMEOUT 900 ENVIRONMENT "${environment}")
endfunction()

set(MATMUX_METAL_RANDOM_BATCHES 0 CACHE STRING "Which batches of random cases run on the stand-in: a digit, or *")
add_metal_test(shared_suite asan matmux_tests "*/metal:*/metal_${MATMUX_METAL_RANDOM_BATCHES}")
add_metal_test(back_end asan metal_tests "*")
add_metal_test(back_end tsan metal_tests "MetalKernels.*")
