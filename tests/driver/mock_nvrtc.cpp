// An old NVRTC 12, which knows no chip after Hopper and compiles nothing. MOCK_NVRTC_MINOR is its minor
// version.
#include <nvrtc.h>

#include <cstdlib>

nvrtcResult nvrtcVersion(int* major, int* minor) {
  const char* setting = std::getenv("MOCK_NVRTC_MINOR");
  *major = 12;
  *minor = setting != nullptr ? setting[0] - '0' : 4;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
  *count = 1;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int* architectures) {
  architectures[0] = 90;
  return NVRTC_SUCCESS;
}

const char* nvrtcGetErrorString(nvrtcResult /*result*/) { return "the mock compiles nothing"; }

#define FAILS(symbol)                       \
  nvrtcResult mock_##symbol() asm(#symbol); \
  nvrtcResult mock_##symbol() { return NVRTC_ERROR_INTERNAL_ERROR; }

// clang-format off
FAILS(nvrtcCreateProgram) FAILS(nvrtcDestroyProgram) FAILS(nvrtcCompileProgram) FAILS(nvrtcGetProgramLogSize)
FAILS(nvrtcGetProgramLog) FAILS(nvrtcGetCUBINSize) FAILS(nvrtcGetCUBIN)
    // clang-format on
