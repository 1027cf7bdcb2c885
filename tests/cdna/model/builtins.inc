// Comes before a kernel's source when that is compiled for the model, and stands in for clang's AMDGPU builtins.
#include "wave.hpp"

#define __HIP__ 1
#define amdgpu_flat_work_group_size(least, most)
#define __bf16 short  // only its bits are moved, and x86 would call a library for that
#define __shared__ static __attribute__((section("lds")))
extern "C" __attribute__((weak, visibility("hidden"))) char __start_lds[], __stop_lds[];

#define __builtin_amdgcn_workitem_id_x() model::position.thread
#define __builtin_amdgcn_workgroup_id_x() model::position.block
#define __builtin_amdgcn_workgroup_size_x() model::position.threads
#define __builtin_amdgcn_grid_size_x() (model::position.threads * model::position.blocks)
#define __builtin_amdgcn_fence(order, scope)
#define __builtin_amdgcn_s_barrier model::barrier
#define __builtin_amdgcn_ds_bpermute model::permute

namespace model {

#ifdef __gfx942__
constexpr int kChip = 942;
#else
constexpr int kChip = 950;
#endif

template <Format kA, Format kB, int kSide, int kDepth, Variant kVariant = Variant::dense>
struct Opcode {
  static constexpr Instruction instruction{kA, kB, kSide, kDepth, kVariant, kChip == 942};

  /// The first modifier of a dense instruction is zero, like the others.
  template <class A, class B, class Sums>
  static Sums issue(A a, B b, Sums sums, int extra, int b_scale, int /*zero*/) {
    multiply(instruction, &a, &b, &sums, extra, b_scale);
    return sums;
  }
};

/// The compiler drops scales that are both constant zeros. The model drops any that are both zero.
template <int kSide, int kA, int kB, class Operand, class Sums>
Sums f8f6f4(Operand a, Operand b, Sums sums, int a_scale, int b_scale) {
  constexpr int one = 127;
  const bool is_scaled = (a_scale | b_scale) != 0;
  return Opcode<kA ? Format::bf8 : Format::fp8, kB ? Format::bf8 : Format::fp8, kSide, 2048 / kSide,
                Variant::scaled>::issue(a, b, sums, is_scaled ? a_scale : one, is_scaled ? b_scale : one, 0);
}

template <class First, class Second>
Entry entry(void (*)(First, Second), void (*run)(void* const*)) {
  return {run, {sizeof(First), sizeof(Second)}, __start_lds, __stop_lds, kChip};
}

template <class First, class Second>
void call(void (*kernel)(First, Second), void* const* arguments) {
  kernel(*static_cast<First*>(arguments[0]), *static_cast<Second*>(arguments[1]));
}

}  // namespace model

#define MODEL_ENTRY(kernel)                                                       \
  extern "C" __attribute__((visibility("default"))) const model::Entry kernel##_entry = \
      model::entry(kernel, [](void* const* arguments) { model::call(kernel, arguments); });

#define MODEL_OPCODE(a, b, ...) model::Opcode<model::Format::a, model::Format::b, __VA_ARGS__>::issue
#define __builtin_amdgcn_mfma_f32_16x16x4f32 MODEL_OPCODE(f32, f32, 16, 4)
#define __builtin_amdgcn_mfma_f32_4x4x4f16 MODEL_OPCODE(f16, f16, 4, 4)
#define __builtin_amdgcn_mfma_f32_16x16x16f16 MODEL_OPCODE(f16, f16, 16, 16)
#define __builtin_amdgcn_mfma_f32_32x32x8f16 MODEL_OPCODE(f16, f16, 32, 8)
#define __builtin_amdgcn_mfma_f32_4x4x4bf16_1k MODEL_OPCODE(bf16, bf16, 4, 4)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k MODEL_OPCODE(bf16, bf16, 16, 16)
#define __builtin_amdgcn_mfma_f32_32x32x8bf16_1k MODEL_OPCODE(bf16, bf16, 32, 8)
#define __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8 MODEL_OPCODE(fp8, fp8, 16, 32)
#define __builtin_amdgcn_mfma_f32_16x16x32_fp8_bf8 MODEL_OPCODE(fp8, bf8, 16, 32)
#define __builtin_amdgcn_mfma_f32_16x16x32_bf8_fp8 MODEL_OPCODE(bf8, fp8, 16, 32)
#define __builtin_amdgcn_mfma_f32_16x16x32_bf8_bf8 MODEL_OPCODE(bf8, bf8, 16, 32)
#define __builtin_amdgcn_mfma_f32_32x32x16_fp8_fp8 MODEL_OPCODE(fp8, fp8, 32, 16)
#define __builtin_amdgcn_mfma_f32_32x32x16_fp8_bf8 MODEL_OPCODE(fp8, bf8, 32, 16)
#define __builtin_amdgcn_mfma_f32_32x32x16_bf8_fp8 MODEL_OPCODE(bf8, fp8, 32, 16)
#define __builtin_amdgcn_mfma_f32_32x32x16_bf8_bf8 MODEL_OPCODE(bf8, bf8, 32, 16)
#define __builtin_amdgcn_mfma_i32_16x16x32_i8 MODEL_OPCODE(i8, i8, 16, 32)
#define __builtin_amdgcn_mfma_i32_32x32x16_i8 MODEL_OPCODE(i8, i8, 32, 16)
#define __builtin_amdgcn_smfmac_f32_16x16x32_f16 MODEL_OPCODE(f16, f16, 16, 32, model::Variant::sparse)
#define __builtin_amdgcn_smfmac_f32_32x32x16_f16 MODEL_OPCODE(f16, f16, 32, 16, model::Variant::sparse)

#ifdef __gfx950__
#define __builtin_amdgcn_mfma_f32_16x16x32_f16 MODEL_OPCODE(f16, f16, 16, 32)
#define __builtin_amdgcn_mfma_f32_32x32x16_f16 MODEL_OPCODE(f16, f16, 32, 16)
#define __builtin_amdgcn_mfma_f32_16x16x32_bf16 MODEL_OPCODE(bf16, bf16, 16, 32)
#define __builtin_amdgcn_mfma_f32_32x32x16_bf16 MODEL_OPCODE(bf16, bf16, 32, 16)
#define __builtin_amdgcn_mfma_i32_16x16x64_i8 MODEL_OPCODE(i8, i8, 16, 64)
#define __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(a, b, sums, of_a, of_b, a_byte, a_scale, b_byte, b_scale) \
  model::f8f6f4<16, of_a, of_b>(a, b, sums, a_scale, b_scale)
#define __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(a, b, sums, of_a, of_b, a_byte, a_scale, b_byte, b_scale) \
  model::f8f6f4<32, of_a, of_b>(a, b, sums, a_scale, b_scale)
#endif
