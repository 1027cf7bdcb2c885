include("${CMAKE_CURRENT_LIST_DIR}/matmux-targets.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/Fused.cmake")
