#include "verify/exercises.hpp"

namespace matmux::verify {
namespace {

constexpr Values kIntegers = Values::small_integers;

std::vector<Exercise> dense_exercises(bool small) {
  using enum DType;
  using enum Scaling;
  // K = 8100 cuts into any catalogue split and wraps around every pipeline. The short Ks end before one is
  // full.
  std::vector<Exercise> all = {
      {{.m = 1, .n = 8, .k = 1, .values = kIntegers}, true},
      {{.m = 13, .n = 296, .k = 8100, .values = kIntegers}, true},
      {{.m = 267, .n = 280, .k = 1001}, true},
      {{.m = 37, .n = 131, .k = 8100, .c_type = f32, .c = {.packed = true, .offset = 1}}, true},
      // Some tiles fit only where there is no promotion.
      {{.m = 131, .n = 272, .k = 4050, .a_type = bf16, .values = kIntegers}, true},
      {{.m = 70,
        .n = 264,
        .k = 4050,
        .a_type = f16,
        .bias = f16,
        .activation = Activation::gelu,
        .a = {.transposed = true},
        .b = {}}},
      {{.m = 150, .n = 260, .k = 8100, .a_type = i8, .c_type = i32}},
      {{.m = 66, .n = 140, .k = 2025, .a_type = f32}},
      {{.m = 66, .n = 140, .k = 2025, .a_type = f32, .tf32 = true}},
      {{.m = 140,
        .n = 264,
        .k = 8100,
        .b_type = e5m2,
        .scale_a = line,
        .scale_b = line,
        .bias = bf16,
        .residual = bf16,
        .residual_is_c = true}},
      {{.m = 140, .n = 576, .k = 8100, .values = kIntegers, .scale_a = block, .scale_b = block}},
      {{.m = 267,
        .n = 296,
        .k = 4050,
        .values = kIntegers,
        .scale_a = block,
        .scale_b = block,
        .extras = {.transposed = true}}},
      {{.m = 267, .n = 400, .k = 4050, .c_type = e5m2, .scale_a = line, .scale_b = line}},
      {{.m = 45,
        .n = 512,
        .k = 8100,
        .a_type = i8,
        .scale_a = block,
        .scale_b = block,
        .activation = Activation::swiglu}},
      {{.m = 135,
        .n = 416,
        .k = 8100,
        .c_type = e4m3,
        .bias = f32,
        .activation = Activation::swiglu,
        .out_scale = tensor,
        .fast_accum = true}},
      {{.m = 20,
        .n = 72,
        .k = 16300,
        .values = kIntegers,
        .scale_a = line,
        .activation = Activation::relu,
        .residual = f32},
       false,
       2},
      {{.m = 70, .n = 141, .k = 8101, .values = kIntegers, .a = {.packed = true}, .b = {.packed = true}},
       false,
       0,
       true},
  };
  const Packing int4 = packing_of(Format::int4);
  all.insert(all.end(),
             {{{.m = 13, .n = 296, .k = 8130, .a_type = bf16, .values = kIntegers, .packing = int4}, true},
              {{.m = 267, .n = 410, .k = 4090, .a_type = bf16, .packing = int4}, true},
              {{.m = 150,
                .n = 280,
                .k = 8100,
                .values = kIntegers,
                .scale_a = line,
                .packing = packing_of(Format::int4, 128, f16, true)}},
              {{.m = 70,
                .n = 141,
                .k = 4050,
                .a_type = f16,
                .bias = f16,
                .residual = f16,
                .packing = packing_of(Format::int4, 32, f32, true)}},
              {{.m = 135,
                .n = 416,
                .k = 8100,
                .a_type = bf16,
                .bias = bf16,
                .activation = Activation::swiglu,
                .packing = packing_of(Format::mxfp4)}},
              {{.m = 45,
                .n = 264,
                .k = 8100,
                .a_type = f16,
                .values = kIntegers,
                .packing = packing_of(Format::nvfp4)},
               false,
               2},
              {{.m = 140,
                .n = 272,
                .k = 8128,
                .a_type = bf16,
                .values = kIntegers,
                .packing = packing_of(Format::lossless)}},
              {{.m = 140,
                .n = 264,
                .k = 8100,
                .a_type = bf16,
                .b_type = e4m3,
                .values = kIntegers,
                .scale_b = line}},
              {{.m = 20, .n = 264, .k = 8100, .a_type = f16, .b_type = i8, .scale_b = line}}});
  if (!small) {
    all.push_back(
        {{.m = 2100, .n = 4624, .k = 320, .a_type = bf16, .values = kIntegers, .packing = int4}, true});
    // Full TMA boxes, several waves and several raster groups.
    all.push_back({{.m = 9, .n = 33000, .k = 2000, .values = kIntegers}, true});
    all.push_back({{.m = 2100, .n = 2312, .k = 700, .values = kIntegers}, true});
    all.push_back({{.m = 2100,
                    .n = 2312,
                    .k = 300,
                    .values = kIntegers,
                    .scale_a = block,
                    .scale_b = line,
                    .bias = bf16,
                    .residual = bf16,
                    .extras = {.transposed = true}}});
    all.push_back(
        {{.m = 2100, .n = 2312, .k = 300, .c_type = f32, .scale_a = line, .scale_b = line, .bias = f32}});
    all.push_back({{.m = 2100,
                    .n = 4624,
                    .k = 300,
                    .a_type = bf16,
                    .scale_a = line,
                    .activation = Activation::swiglu,
                    .residual = f32}});
  }
  return all;
}

/// Each grouping meets a b that is multiplied as it is, and one that is decoded, since those have catalogues
/// of their own.
std::vector<Exercise> grouped_exercises() {
  using enum DType;
  using enum Grouping;
  const Case wide{.m = 150, .n = 272, .k = 1000, .a_type = bf16, .values = kIntegers, .bias = bf16};
  const Case blocks{.m = 150,
                    .n = 384,
                    .k = 640,
                    .values = kIntegers,
                    .scale_a = Scaling::block,
                    .scale_b = Scaling::block};
  const Case int4{.m = 150,
                  .n = 272,
                  .k = 1000,
                  .a_type = bf16,
                  .values = kIntegers,
                  .packing = packing_of(Format::int4)};
  std::vector<Exercise> all{{.spec = wide, .grouping = batched},
                            {.spec = int4, .grouping = batched},
                            {.spec = blocks, .grouping = offsets},
                            {.spec = wide, .grouping = counts}};

  const Case experts{.m = 70,
                     .n = 768,
                     .k = 384,
                     .a_type = bf16,
                     .scale_b = Scaling::none,
                     .activation = Activation::swiglu};
  Case fp8 = experts, gpt_oss = experts;
  fp8.b_type = e4m3, fp8.scale_b = Scaling::block;
  gpt_oss.packing = packing_of(Format::mxfp4), gpt_oss.group = 32, gpt_oss.bias = bf16;
  gpt_oss.activation = Activation::swiglu_oai, gpt_oss.limit = 7, gpt_oss.interleaved = true;
  for (Case layer : {experts, fp8, gpt_oss}) {
    for (const Grouping grouping : {gathered, sorted, pairs, summed_pairs}) {
      layer.m = goes_by_pairs(grouping) ? 3 : experts.m;
      all.push_back({.spec = layer, .grouping = grouping});
    }
  }
  return all;
}

}  // namespace

std::vector<Exercise> exercises(bool small) {
  std::vector<Exercise> all = dense_exercises(small);
  for (const Exercise& exercise : grouped_exercises()) all.push_back(exercise);
  return all;
}

}  // namespace matmux::verify
