#include "tools/cublaslt.hpp"

#include <algorithm>
#include <bit>

#include "support/shared_library.hpp"
#include "support/toolkit.hpp"

#ifdef MATMUX_HAS_CUBLASLT
#include <cublasLt.h>

namespace matmux::tools {
namespace {

using timing::kScaleA;
using timing::kScaleB;
using timing::Operands;
using timing::Product;

constexpr std::size_t kWorkspaceBytes = std::size_t{64} << 20;
constexpr int kProposals = 8;

struct Api {
  SharedLibrary library{"cuBLASLt", toolkit_locations({"libcublasLt.so.13", "libcublasLt.so.12"})};
  MATMUX_IMPORT(cublasLtCreate);
  MATMUX_IMPORT(cublasLtDestroy);
  MATMUX_IMPORT(cublasLtGetVersion);
  MATMUX_IMPORT(cublasLtGetStatusString);
  MATMUX_IMPORT(cublasLtMatmulDescInit_internal);
  MATMUX_IMPORT(cublasLtMatmulDescSetAttribute);
  MATMUX_IMPORT(cublasLtMatrixLayoutInit_internal);
  MATMUX_IMPORT(cublasLtMatmulPreferenceInit_internal);
  MATMUX_IMPORT(cublasLtMatmulPreferenceSetAttribute);
  MATMUX_IMPORT(cublasLtMatmulAlgoGetHeuristic);
  MATMUX_IMPORT(cublasLtMatmul);
};

const Api& api() {
  static const Api instance;
  return instance;
}

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS)
    fail(ErrorKind::device, "cuBLASLt failed: {}", api().cublasLtGetStatusString(status));
}

cudaDataType cuda_type(DType type) {
  switch (type) {
    case DType::e4m3: return CUDA_R_8F_E4M3;
    case DType::e5m2: return CUDA_R_8F_E5M2;
    case DType::bf16: return CUDA_R_16BF;
    case DType::f16: return CUDA_R_16F;
    case DType::i8: return CUDA_R_8I;
    case DType::i32: return CUDA_R_32I;
    case DType::e4m3fnuz:
    case DType::e5m2fnuz: fail(ErrorKind::type, "cuBLASLt has no {}", name_of(type));
    case DType::f32: break;
  }
  return CUDA_R_32F;
}

/// cuBLASLt is column-major, so it is asked for c^T = b^T a^T: its A is our b.
struct Description {
  explicit Description(const Operands& operands) {
    const bool is_integer = operands.a.type == DType::i8;
    const cublasComputeType_t compute = is_integer ? CUBLAS_COMPUTE_32I
                                        : operands.ops.tf32 && operands.a.type == DType::f32
                                            ? CUBLAS_COMPUTE_32F_FAST_TF32
                                            : CUBLAS_COMPUTE_32F;
    check(api().cublasLtMatmulDescInit_internal(&operation, sizeof operation, compute,
                                                is_integer ? CUDA_R_32I : CUDA_R_32F));
    const bool is_n_by_k = operands.b.row_stride == 1;
    set(CUBLASLT_MATMUL_DESC_TRANSA, is_n_by_k ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (is_fp8(operands.a.type)) {
      set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, operands.ops.scale_b.tensor->data);
      set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, operands.ops.scale_a.tensor->data);
      set_scale_modes(operands);
      set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, static_cast<std::int8_t>(operands.ops.fast_accum));
    }
    alpha = is_integer ? 1
                       : std::bit_cast<std::int32_t>(
                             is_fp8(operands.a.type) || !operands.ops.scale_a.tensor ? 1 : kScaleA * kScaleB);
    lay_out(weights, is_n_by_k ? operands.b.transposed() : operands.b);
    lay_out(tokens, operands.a);
    lay_out(output, operands.c);
  }

  void set_scale_modes([[maybe_unused]] const Operands& operands) {
    const ConstView& of_b = *operands.ops.scale_b.tensor;
    if (of_b.rows * of_b.cols == 1) return;
#if CUBLAS_VER_MAJOR * 100 + CUBLAS_VER_MINOR >= 1209
    const bool by_line = of_b.rows == 1 && of_b.cols == operands.b.cols;
    set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE,
        by_line ? CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F : CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE,
        by_line ? CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F : CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
#else
    fail(ErrorKind::device, "cuBLASLt takes scales for lines and blocks from 12.9 on");
#endif
  }

  template <class Value>
  void set(cublasLtMatmulDescAttributes_t attribute, Value value) {
    check(api().cublasLtMatmulDescSetAttribute(&operation, attribute, static_cast<const void*>(&value),
                                               sizeof value));
  }

  static void lay_out(cublasLtMatrixLayoutOpaque_t& layout, const ConstView& lines) {
    check(api().cublasLtMatrixLayoutInit_internal(&layout, sizeof layout, cuda_type(lines.type), lines.cols,
                                                  lines.rows, lines.row_stride));
  }

  cublasLtMatmulDescOpaque_t operation{};
  cublasLtMatrixLayoutOpaque_t weights{}, tokens{}, output{};
  std::int32_t alpha;  ///< the bits of a number of the compute type
};

struct Session {
  explicit Session(const Context& context) : workspace(context.allocate(kWorkspaceBytes)) {
    check(api().cublasLtCreate(&handle));
  }
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() { destroy(handle); }

  decltype(Api::cublasLtDestroy) destroy = api().cublasLtDestroy;
  Buffer workspace;
  cublasLtHandle_t handle = nullptr;
};

std::vector<Product> propose(const std::shared_ptr<Session>& session, const Operands& like) {
  const auto d = std::make_shared<Description>(like);
  cublasLtMatmulPreferenceOpaque_t preference{};
  check(api().cublasLtMatmulPreferenceInit_internal(&preference, sizeof preference));
  check(api().cublasLtMatmulPreferenceSetAttribute(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                                   &kWorkspaceBytes, sizeof kWorkspaceBytes));
  std::vector<cublasLtMatmulHeuristicResult_t> proposals(kProposals);
  int found = 0;
  const cublasStatus_t status = api().cublasLtMatmulAlgoGetHeuristic(
      session->handle, &d->operation, &d->weights, &d->tokens, &d->output, &d->output, &preference,
      kProposals, proposals.data(), &found);
  proposals.resize(status == CUBLAS_STATUS_SUCCESS ? found : 0);

  std::vector<Product> products;
  for (const cublasLtMatmulHeuristicResult_t& proposal : proposals) {
    const Product product = [session, d, algorithm = proposal.algo](const Operands& o, Stream stream) {
      const float beta = 0;
      check(api().cublasLtMatmul(session->handle, &d->operation, &d->alpha, o.b.data, &d->weights, o.a.data,
                                 &d->tokens, &beta, o.c.data, &d->output, o.c.data, &d->output, &algorithm,
                                 session->workspace.get(), kWorkspaceBytes,
                                 static_cast<cudaStream_t>(stream)));
    };
    products.push_back(product);
  }
  return products;
}

}  // namespace

VendorLibrary cublaslt(const Context& context) {
  const std::size_t number = api().cublasLtGetVersion();
  return {fmt::format("cuBLASLt {}.{}.{}", number / 10000, number / 100 % 100, number % 100),
          std::bind_front(propose, std::make_shared<Session>(context))};
}

}  // namespace matmux::tools
#else
namespace matmux::tools {

VendorLibrary cublaslt(const Context& /*context*/) {
  fail(ErrorKind::device,
       "cuBLASLt is not timed: matmux was built on a machine without the CUDA toolkit's headers");
}

}  // namespace matmux::tools
#endif
