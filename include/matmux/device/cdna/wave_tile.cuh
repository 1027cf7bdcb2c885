// A wave's part of a tile: its sums, and how a step in LDS is added to them.
#pragma once

#include "matmux/device/cdna/panel.cuh"
#include "matmux/device/cdna/warp_gemm.cuh"

namespace matmux::cdna {

/// The waves' MMA tiles are interleaved in both directions, so that every wave has work in each epilogue
/// subtile.
template <Tiling T, Mainloop L, DType kStagedA, DType kStagedB>
class WaveTile {
  static constexpr Geometry G{T};
  static constexpr int kSlices = T.k / kSliceBytes;
  static constexpr int kSliceDepth = kSliceBytes / size_of(kStagedA);
  static constexpr int kRowsApart = G.waves_down() * kFragmentSide;
  static constexpr int kColsApart = G.waves_across() * kFragmentSide;
  static constexpr int kDown = T.m / kRowsApart;
  static constexpr int kAcross = T.n / kColsApart;
  // A lane's four columns share one block scale, unless the up half of a gated b starts at a column that is
  // not a multiple of four.
  static constexpr int kScalesAFragment = L.gated ? 4 : 1;
  static_assert(kScaleBlock % kSliceDepth == 0, "a slice has one scale");

  using Partial = conditional_t<kStagedA == DType::i8, int, float>;
  // With TransposeC, a lane's sums are four neighbours along N. With an access count of 2, each part of K
  // that it loads is one 16-byte chunk.
  using Gemm = WarpGemm<Element<kStagedA>, Element<kStagedB>, Partial, kFragmentSide, kFragmentSide,
                        kSliceDepth, true, false, false, 2>;

 public:
  using Sum = Element<L.sum_type()>;
  static constexpr int depth = kSlices * kSliceDepth;

  /// A lane's block scales for one step.
  struct Scales {
    float rows[kSlices][kDown];
    float cols[kSlices][kAcross][kScalesAFragment];
  };

  template <class LinesA, class LinesB>
  static MATMUX_DEVICE Scales fetch_scales(const BlockScales& from, const LinesA& rows, const LinesB& cols,
                                           i64 first_k, int depth_left) {
    Scales scales;
#pragma unroll
    for (int slice = 0; slice < (L.block_scaled() ? kSlices : 0); ++slice) {
      const i64 block = (first_k + min(slice * kSliceDepth, depth_left - 1)) / kScaleBlock;
      const auto read = [&](const Strided<const void>& matrix, i64 line) {
        return matrix.data != nullptr ? *matrix.at<const float>(line, block) : 1;
      };
#pragma unroll
      for (int i = 0; i < kDown; ++i) scales.rows[slice][i] = read(from.a, rows[sum_place(i, 0).row]);
#pragma unroll
      for (int j = 0; j < kAcross * kScalesAFragment; ++j) {
        const int across = j / kScalesAFragment, value = j % kScalesAFragment;
        scales.cols[slice][across][value] =
            read(from.b, cols[sum_place(0, across).col + value] / kScaleBlock);
      }
    }
    return scales;
  }

  MATMUX_DEVICE void add_step(const u8* a_panel, const u8* b_panel, const Scales& scales) {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      typename Gemm::FragmentB b[kAcross];
#pragma unroll
      for (int j = 0; j < kAcross; ++j) load(b[j], b_panel, T.n, corner(0, j).col, slice);
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        typename Gemm::FragmentA a;
        load(a, a_panel, T.m, corner(i, 0).row, slice);
#pragma unroll
        for (int j = 0; j < kAcross; ++j) {
          if constexpr (L.block_scaled()) {
            Partial partials[4] = {};
            Gemm::add(partials, a, b[j]);
#pragma unroll
            for (int value = 0; value < 4; ++value) {
              sums_[i][j][value] += float(partials[value]) *
                                    (scales.rows[slice][i] * scales.cols[slice][j][value % kScalesAFragment]);
            }
          } else {
            Gemm::add(sums_[i][j], a, b[j]);
          }
        }
      }
    }
  }

  /// Writes this wave's sums in the subtile of rows from `first_row` on.
  MATMUX_DEVICE void publish(Sum* subtile, int first_row) const {
    constexpr int height = G.subtile_rows(), pitch = G.sum_pitch();
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      if (i * kRowsApart / height * height != first_row) continue;
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        const Place at = sum_place(i % (height / kRowsApart), j);
        const Sum(&sums)[4] = sums_[i][j];
        *reinterpret_cast<Registers<Sum, 4>*>(subtile + at.row * pitch + at.col) =
            Registers<Sum, 4>{sums[0], sums[1], sums[2], sums[3]};
      }
    }
  }

 private:
  static MATMUX_DEVICE int lane() { return simt::thread_index() % kLanes; }

  /// The position of an MMA tile within the block's tile.
  static MATMUX_DEVICE Place corner(int down, int across) {
    constexpr int waves_down = G.waves_down();
    const int wave = simt::thread_index() / kLanes;
    return {down * kRowsApart + wave % waves_down * kFragmentSide,
            across * kColsApart + wave / waves_down * kFragmentSide};
  }

  /// The position of the first of this lane's four sums within an MMA tile.
  static MATMUX_DEVICE Place sum_place(int down, int across) {
    const Place within = Gemm::c_place(lane(), 0);
    return {corner(down, across).row + within.row, corner(down, across).col + within.col};
  }

  /// In LDS both operands lie along K, so A's layout serves for B too.
  template <class Value, int kSize>
  static MATMUX_DEVICE void load(Value (&fragment)[kSize], const u8* panel, int lines, int first_line,
                                 int slice) {
    constexpr int run = kChunkBytes / sizeof(Value);
#pragma unroll
    for (int element = 0; element < kSize; element += run) {
      const Place at = Gemm::a_place(lane(), element);
      const int offset = chunk_offset(lines, at.row, slice * kSliceChunks + at.col / run);
      const uint4 chunk = *reinterpret_cast<const uint4*>(panel + first_line * kSliceBytes + offset);
      __builtin_memcpy(fragment + element, &chunk, kChunkBytes);
    }
  }

  Sum sums_[kDown][kAcross][4] = {};
};

}  // namespace matmux::cdna
