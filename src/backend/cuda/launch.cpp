#include "backend/cuda/launch.hpp"

#include <algorithm>

#include "backend/cuda/tma_params.hpp"

namespace matmux::cuda {

bool CudaQueue::reaches(const void* address) const {
  const auto own = reinterpret_cast<CUdeviceptr>(address);
  CUdeviceptr mapped = 0;
  CUpointer_attribute wanted = CU_POINTER_ATTRIBUTE_DEVICE_POINTER;
  void* answer = &mapped;
  return driver().cuPointerGetAttributes(1, &wanted, &answer, own) == CUDA_SUCCESS && mapped == own;
}

bool CudaQueue::is_capturing() const {
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  driver().cuStreamIsCapturing(stream_, &capture);
  return capture == CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

void CudaQueue::enqueue(Kernel kernel, const Grid& grid, const void* params, const void* hooks) const {
  std::array<CUlaunchAttribute, 3> attributes{};
  unsigned count = 0;
  if (grid.cluster_size > 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {static_cast<unsigned>(grid.cluster_size), 1, 1};
  }
  if (overlaps_) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  // Blocks share an SM with the product's only if they divide it between L1 and shared memory as those do.
  if (grid.joins_a_product && gpu_.takes_carveout_at_launch()) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
    attributes[count++].value.sharedMemCarveout = CU_SHAREDMEM_CARVEOUT_MAX_SHARED;
  }
  const CUlaunchConfig config{
      .gridDimX = static_cast<unsigned>(std::clamp<std::int64_t>(grid.blocks, 1, kMaxExtent)),
      .gridDimY = static_cast<unsigned>(grid.rows),
      .gridDimZ = 1,
      .blockDimX = static_cast<unsigned>(grid.threads),
      .blockDimY = 1,
      .blockDimZ = 1,
      .sharedMemBytes = static_cast<unsigned>(grid.shared_bytes),
      .hStream = stream_,
      .attrs = attributes.data(),
      .numAttrs = count};
  const void* arguments[] = {params, hooks};
  CUfunction function = gpu_.function_of(*static_cast<LoadedKernel*>(kernel));
  check(driver().cuLaunchKernelEx(&config, function, const_cast<void**>(arguments), nullptr),
        "launch a kernel");
}

void CudaQueue::multiply(const Prepared& prepared, const KernelInputs& inputs, const void* hooks) const {
  const Plan& plan = prepared.plan;
  if (!plan.schedule.tma) return Queue::multiply(prepared, inputs, hooks);
  const Tiling& t = plan.config.tiling;
  const int planes = std::max(plan.config.planes, 1);
  const sm90_sm100::Params params = tma_params(plan, inputs, gpu_.architecture());
  enqueue(prepared.product,
          {plan.schedule.blocks / planes, plan.schedule.threads, plan.schedule.shared_bytes,
           t.cluster_m * t.cluster_n * t.split_k, planes},
          &params, hooks);
}

}  // namespace matmux::cuda
