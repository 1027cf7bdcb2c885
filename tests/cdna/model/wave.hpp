// What a kernel that is compiled for the CPU asks of the model. No system header, so that it compiles
// quickly.
#pragma once

#pragma GCC visibility push(default)
namespace model {

enum class Format { f32, f16, bf16, fp8, bf8, i8 };
enum class Variant { dense, sparse, scaled };

struct Instruction {
  Format a, b;
  int side, depth;
  Variant variant;
  bool is_fnuz;
};

struct Position {
  unsigned thread, block, threads, blocks;
};

/// Of the lane that is running.
extern Position position;

// Each returns once the whole wave, or for the barrier the whole block, has called it.
void multiply(const Instruction& instruction, const void* a, const void* b, void* sums, int a_extra,
              int b_scale);
int permute(int byte_of_lane, int value);
void barrier();

/// What a module exports for each kernel, as NAME_entry.
struct Entry {
  void (*run)(void* const* arguments);
  unsigned long argument_sizes[2];
  char* lds_begin;
  char* lds_end;
  int chip;
};

}  // namespace model
#pragma GCC visibility pop
