// Many products in one launch: how the rows of a meet a batch of b's, and how a tile finds its own.
#pragma once

#include "matmux/device/common/strided.hpp"
#include "matmux/device/common/tile_order.hpp"

namespace matmux {

/// A "group" is the rows that go with one matrix of b. A "pair" is a token with one of its experts.
enum class Grouping : u8 {
  none,
  batched,  ///< Each group is a matrix of a and of c.
  counts,   ///< The same, but only the first counts[g] rows exist.
  offsets,  ///< a and c are one matrix each, and group g is the rows that end at offsets[g].
  // The rest serve moe().
  sorted,        ///< As `offsets`, for pairs that have been sorted by expert.
  gathered,      ///< As `sorted`, but a has a row for each token, which all its pairs read.
  pairs,         ///< Each pair is a product of its own, with its token's one row. Nothing is sorted.
  summed_pairs,  ///< Each pair has one row of a, and a token's products are weighted and added into one of c.
};

/// Whether a pass before the product has to list the tiles, because only the device knows the groups' sizes.
MATMUX_FN constexpr bool lists_tiles(Grouping grouping) {
  return grouping >= Grouping::counts && grouping <= Grouping::gathered;
}
MATMUX_FN constexpr bool goes_by_pairs(Grouping grouping) { return grouping >= Grouping::pairs; }
MATMUX_FN constexpr bool batches_rows(Grouping grouping) {
  return grouping == Grouping::batched || grouping == Grouping::counts || goes_by_pairs(grouping);
}

/// A matrix of integers, as frameworks keep them.
struct Indices {
  const void* data = nullptr;
  bool is_64_bit = false;
  i64 rows = 0;
  i64 cols = 0;
  i64 row_stride = cols;
  i64 col_stride = 1;

  [[nodiscard]] MATMUX_FN i64 at(i64 row, i64 col) const {
    const i64 offset = row * row_stride + col * col_stride;
    return is_64_bit ? static_cast<const i64*>(data)[offset] : static_cast<const int*>(data)[offset];
  }
};

/// Each token's experts, and their weights in its sum.
struct Routing {
  Indices ids;
  Strided<const void> weights;
  DType weight_type;
  int experts;

  /// -1 for an expert that is not here.
  [[nodiscard]] MATMUX_FN int expert(int token, int slot) const {
    const i64 id = ids.at(token, slot);
    return id >= 0 && id < experts ? int(id) : -1;
  }
  [[nodiscard]] MATMUX_FN int expert(u32 pair) const {
    return expert(int(pair / top_k()), int(pair % top_k()));
  }
  [[nodiscard]] MATMUX_FN u32 top_k() const { return u32(ids.cols); }
};

/// Which matrix of each batch a tile works on. Scales, the bias and the residual follow the operand that they
/// belong to.
struct Group {
  int a = 0, b = 0, c = 0;
  const int* rows = nullptr;  ///< Under Grouping::gathered, the row of a for each row of c.

  [[nodiscard]] MATMUX_FN i64 row_of_a(i64 m) const { return rows != nullptr ? rows[m] : m; }
};

/// A tile's place: its group, whose rows end at `m_end`; its first row; and its index along N.
struct GroupTile {
  Group group;
  int m, m_end;
  u32 n;
};

/// One for each row of tiles, in the order of the groups. Entries of one group are alike.
struct alignas(16) ListedGroup {
  int group;
  int begin, end;  ///< its rows
  u32 first;       ///< its first entry
};

struct TileList {
  u32* size;
  ListedGroup* entries;
  int tile_rows;

  static MATMUX_FN constexpr i64 bytes_for(i64 entries) { return (entries + 1) * i64{sizeof(ListedGroup)}; }
  static MATMUX_FN TileList at(void* memory, int tile_rows) {
    return {static_cast<u32*>(memory), memory != nullptr ? static_cast<ListedGroup*>(memory) + 1 : nullptr,
            tile_rows};
  }

  [[nodiscard]] MATMUX_FN u32 entries_for(int rows) const { return u32(ceil_div(i64{rows}, tile_rows)); }

  MATMUX_FN void add(const ListedGroup& group) const {
    const u32 count = entries_for(group.end - group.begin);
    for (u32 i = 0; i < count; ++i) entries[group.first + i] = group;
  }
};

struct GroupParams {
  int batch;  ///< the matrices of c
  TileList list;
  const int* rows;  ///< See Group.
  Routing routing;
  /// The list or the ids were complete before the previous kernel began, so they can be read before it ends.
  bool is_ready;

  /// How many tiles there are. `order` is that of one matrix.
  [[nodiscard]] MATMUX_FN u32 tiles(Grouping grouping, const TileOrder& order) const {
    return lists_tiles(grouping) ? *list.size * order.tiles_n : batch * order.size();
  }

  /// Groups follow one another, each in raster order, so that the tiles which share weights run together.
  /// Pairs are their own kernel's business.
  [[nodiscard]] MATMUX_FN GroupTile tile(Grouping grouping, u32 position, TileOrder order, int tile_rows,
                                         int m) const {
    ListedGroup own{0, 0, m, 0};
    if (lists_tiles(grouping)) {
      own = list.entries[position / order.tiles_n];
      order.tiles_m = ceil_div(u32(own.end - own.begin), u32(tile_rows));
      position -= own.first * order.tiles_n;
    } else {
      own.group = int(position / order.size());
      position -= own.group * order.size();
    }
    const TileIndex index = order.tiles_m == 1 ? TileIndex{0, position} : order[position];
    const int matrix = batches_rows(grouping) ? own.group : 0;
    return {{matrix, own.group, matrix, grouping == Grouping::gathered ? rows : nullptr},
            own.begin + int(index.m) * tile_rows,
            own.end,
            index.n};
  }
};

/// The pass that lists the tiles of `offsets` or `counts`.
struct ListParams {
  Indices sizes;
  int m;
  TileList list;

  /// Whatever the caller wrote, no group leaves the operands. An offset below an earlier one counts as that.
  [[nodiscard]] MATMUX_FN int clamped(int group) const {
    return int(max<i64>(min<i64>(sizes.at(0, group), m), 0));
  }
};

constexpr int kMostExperts = 4096;

/// The pass that sorts pairs by expert, and lists the tiles of both of moe()'s products.
struct RouteParams {
  Routing routing;
  int* tokens;  ///< for each sorted row
  int* places;  ///< For each pair its sorted row, or -1 where its expert is not here.
  TileList lists[2];
};

}  // namespace matmux
