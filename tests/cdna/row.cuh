// One wave multiplies row-major matrices with a WarpGemm, knowing nothing of it but its layouts.
#pragma once

#include "matmux/device/cdna/warp_gemm.cuh"

using namespace matmux;
using namespace matmux::cdna;

/// Memory holds A, B, C and each lane's two scales, this far apart.
constexpr int kPartBytes = 8192;

MATMUX_DEVICE int lane() { return __builtin_amdgcn_workitem_id_x(); }

template <class T>
MATMUX_DEVICE T& element(char* memory, int part, int cols, Place at) {
  return reinterpret_cast<T*>(memory + part * kPartBytes)[at.row * cols + at.col];
}

template <Place (&kPlace)(int, int), class T, int kSize>
MATMUX_DEVICE void load(T (&fragment)[kSize], char* memory, int part, int cols) {
  for (int i = 0; i < kSize; ++i) fragment[i] = element<T>(memory, part, cols, kPlace(lane(), i));
}

template <Place (&kPlace)(int, int), class T, int kSize>
MATMUX_DEVICE void store(const T (&fragment)[kSize], char* memory, int part, int cols) {
  for (int i = 0; i < kSize; ++i) element<T>(memory, part, cols, kPlace(lane(), i)) = fragment[i];
}

enum class Scales { none, stored, constant_zeros };

template <class Gemm, int kN, int kK, Scales kScales = Scales::none>
MATMUX_DEVICE void multiply(char* memory) {
  typename Gemm::FragmentA a;
  typename Gemm::FragmentB b;
  typename Gemm::FragmentC c;
  load<Gemm::a_place>(a, memory, 0, kK);
  load<Gemm::b_place>(b, memory, 1, kN);
  load<Gemm::c_place>(c, memory, 2, kN);
  if constexpr (kScales == Scales::none) Gemm::add(c, a, b);
  if constexpr (kScales == Scales::stored)
    Gemm::add_scaled(c, a, b, element<u8>(memory, 3, kLanes, {0, lane()}),
                     element<u8>(memory, 3, kLanes, {1, lane()}));
  if constexpr (kScales == Scales::constant_zeros) Gemm::add_scaled(c, a, b, 0, 0);
  store<Gemm::c_place>(c, memory, 2, kN);
}

/// Writes the places of A, B and C, by lane and then by element.
template <class Gemm>
MATMUX_DEVICE void list_places(char* memory) {
  for (int i = 0; i < Gemm::operand_size; ++i) {
    element<Place>(memory, 0, Gemm::operand_size, {lane(), i}) = Gemm::a_place(lane(), i);
    element<Place>(memory, 1, Gemm::operand_size, {lane(), i}) = Gemm::b_place(lane(), i);
  }
  for (int i = 0; i < Gemm::sum_size; ++i)
    element<Place>(memory, 2, Gemm::sum_size, {lane(), i}) = Gemm::c_place(lane(), i);
}
