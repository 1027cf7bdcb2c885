# The AMD back end, without its hardware: `ctest -L cdna`.
find_program(MATMUX_CLANG clang++-22)
find_program(MATMUX_OBJDUMP llvm-objdump-22)
if(NOT MATMUX_CLANG OR NOT MATMUX_OBJDUMP)
  message(WARNING "clang++-22 or llvm-objdump-22 was not found, so the AMD back end is not tested.")
  return()
endif()

# One library under both of ROCm's names.
set(rocm "${CMAKE_CURRENT_BINARY_DIR}/rocm")
add_library(cdna_model SHARED model/block.cpp model/instructions.cpp model/runtime.cpp)
target_include_directories(cdna_model PRIVATE "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/src")
target_compile_options(cdna_model PRIVATE -O3 -march=native -fno-semantic-interposition -fno-strict-aliasing
                                          -fcf-protection=none)
target_compile_definitions(
  cdna_model PRIVATE MODEL_CLANG="${MATMUX_CLANG}" MODEL_LIBRARY="$<TARGET_FILE:cdna_model>"
                     MODEL_BUILTINS="${CMAKE_CURRENT_SOURCE_DIR}/model/builtins.inc")
target_link_libraries(cdna_model PRIVATE matmux ${CMAKE_DL_LIBS})
set_target_properties(cdna_model PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${rocm}")
file(MAKE_DIRECTORY "${rocm}")
foreach(name libamdhip64.so.7 libhiprtc.so.7)
  file(CREATE_LINK libcdna_model.so "${rocm}/${name}" SYMBOLIC)
endforeach()

# The cache's key does not cover the model's headers, so its directory does.
set(model_headers "")
foreach(header model/builtins.inc model/wave.hpp)
  file(SHA1 "${CMAKE_CURRENT_SOURCE_DIR}/${header}" digest)
  string(SHA1 model_headers "${model_headers}${digest}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
endforeach()
set(on_the_model "LD_LIBRARY_PATH=${rocm}" MATMUX_TEST_ON_A_MODEL=1 "MATMUX_CLANG=${MATMUX_CLANG}"
                 "MATMUX_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/kernel-cache-${model_headers}")

# Each chip takes its own batch of random cases. Quantisation is the same code on both.
set(gfx950_leaves_out "-*Quantize*")
set(gpu 0)
foreach(chip gfx942 gfx950)
  add_test(NAME cdna_suite_${chip} COMMAND matmux_tests "--gtest_filter=*/hip:*/hip_${gpu}${${chip}_leaves_out}")
  set_tests_properties(cdna_suite_${chip} PROPERTIES LABELS cdna ENVIRONMENT "${on_the_model};MATMUX_MODEL_GPU=${gpu};MATMUX_TEST_CASES_A_BATCH=25")
  math(EXPR gpu "${gpu} + 1")
endforeach()

add_executable(cdna_tests backend_test.cpp)
target_compile_options(cdna_tests PRIVATE -O0)
target_link_libraries(cdna_tests PRIVATE matmux_tools GTest::gmock GTest::gtest_main)
add_test(NAME cdna_backend COMMAND cdna_tests)
set_tests_properties(cdna_backend PROPERTIES LABELS cdna ENVIRONMENT "${on_the_model}")

# These are not named test_*.py, since they need this environment.
foreach(part model dispatcher catalogue)
  add_test(NAME cdna_${part} COMMAND Python::Interpreter -m pytest -q -rs tests/cdna/check_${part}.py
           WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
  set_tests_properties(
    cdna_${part} PROPERTIES LABELS cdna
    ENVIRONMENT "${on_the_model};MATMUX=$<TARGET_FILE:matmux_cli>;MATMUX_OBJDUMP=${MATMUX_OBJDUMP}")
endforeach()
