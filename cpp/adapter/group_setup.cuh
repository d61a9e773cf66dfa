// Turns routing.cuh's table into the arrays that CUTLASS's grouped kernels read, on the device.
//
// The table must have tiles of 128 tokens. Each of its entries is one of CUTLASS's groups, or two
// under a gate. A band's first entry has all the band's tokens, and its other entries are empty.
//
// CUTLASS wants each group's blocked scales to begin a tile of 128 rows, so the tokens' scales are
// copied, entry by entry. The codes of gathered tokens are copied too, since TMA cannot gather.
#pragma once

#include "adapter/cutlass.cuh"
#include "common/fusion.cuh"
#include "common/launch.cuh"

namespace nvfp4::adapter {

constexpr int kListedTokens = 128;
// A thread takes 64 values of the four tokens whose blocked scales lie together.
constexpr int kSetupThreads = 256, kSetupKTiles = kSetupThreads / 32;

struct TokenCopies {
  uint8_t* scales;
  uint8_t* codes;  // this and global_scales are null unless the tokens are gathered
  float* global_scales;

  __host__ __device__ static int k_tiles(const FusedArgs& args) { return ceil_div(args.k, 64); }
  __host__ __device__ static int64_t tile_bytes(const FusedArgs& args) {
    return k_tiles(args) * int64_t{512};
  }

  __device__ void fill(const FusedArgs& args, int entry, int k_tile, int lane) const {
    const GroupTile band = args.groups.tiles[entry];
    const int first = band.index * kListedTokens + lane;
    if (k_tile >= k_tiles(args) || first >= band.tokens) return;
    // K may end halfway. The last MMA reads the other two scales, which must not be NaN.
    const int halves = k_tile * 64 + 32 < args.k ? 2 : 1;
    uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + 32 * i >= band.tokens) break;
      const int row = band.first_token + first + 32 * i;
      const int source = codes ? args.groups.gather[row] : row;
      const uint8_t* own =
          args.a.scales.row(0, source) + int64_t{k_tile} * args.a.scales.group_stride;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (half >= halves) break;
        words[i] |= uint32_t(own[2 * half] | own[2 * half + 1] << 8) << 16 * half;
        if (!codes) continue;
        reinterpret_cast<uint4*>(codes + int64_t{row} * (args.k / 2))[2 * k_tile + half] =
            reinterpret_cast<const uint4*>(args.a.row(0, source))[2 * k_tile + half];
      }
      if (codes && k_tile == 0) global_scales[row] = load_float(args.a.global_scale, 0, source, 1);
    }
    reinterpret_cast<uint4*>(scales + entry * tile_bytes(args))[k_tile * 32 + lane] = {
        words[0], words[1], words[2], words[3]};
  }
};

// G is a GroupedGemm. The arrays have an element for each group, and index 0 is CUTLASS's A.
template <class G>
struct GroupSetup {
  FusedArgs args;
  TokenCopies copies;
  cute::Shape<int, int, int>* shapes;
  const uint8_t **data[2], **scales[2];
  typename G::Stride* strides[2];
  typename G::ScaleLayout* layouts[2];
  typename G::Out** outs;
  typename G::OutStride* out_strides;

  __host__ __device__ int slices() const {
    return ceil_div(TokenCopies::k_tiles(args), kSetupKTiles);
  }
  int64_t ctas() const { return int64_t{args.groups.most_tiles} * slices(); }

  __device__ void run(unsigned cta, unsigned thread) const {
    const int entry = cta / slices(), slice = cta % slices();
    copies.fill(args, entry, slice * kSetupKTiles + thread % kSetupKTiles, thread / kSetupKTiles);
    if (slice == 0 && thread <= args.is_gated()) describe(entry, thread);
  }

 private:
  __device__ void describe(int entry, int side) const {
    constexpr int kTokens = G::kSwapped, kWeights = !G::kSwapped;
    const GroupTile band = args.groups.tiles[entry];
    const Operand& weights = side ? args.up : args.b;
    const int group = (entry << args.is_gated()) + side, tokens = band.index ? 0 : band.tokens;
    const int m = G::kSwapped ? args.n : tokens, n = G::kSwapped ? tokens : args.n;
    shapes[group] = {m, n, args.k};

    const int64_t token_bytes = copies.codes ? args.k / 2 : args.a.row_stride;
    data[kTokens][group] =
        (copies.codes ? copies.codes : args.a.data) + band.first_token * token_bytes;
    data[kWeights][group] = weights.row(band.group, 0);
    strides[kTokens][group] = {token_bytes * 8 / 4, {}, {}};
    strides[kWeights][group] = {weights.row_stride * 8 / 4, {}, {}};
    using Layouts = typename G::Types::Mainloop::Sm1xxBlkScaledConfig;
    scales[kTokens][group] = copies.scales + entry * TokenCopies::tile_bytes(args);
    scales[kWeights][group] = weights.scales.row(band.group, 0);
    layouts[0][group] = Layouts::tile_atom_to_shape_SFA(cute::make_shape(m, n, args.k, 1));
    layouts[1][group] = Layouts::tile_atom_to_shape_SFB(cute::make_shape(m, n, args.k, 1));

    const Output& out = args.out;
    outs[group] = static_cast<typename G::Out*>(out.data) + side * out.batch_stride +
                  band.first_token * out.row_stride;
    // A single token has no row stride of its own.
    cute::get<G::kSwapped>(out_strides[group]) = args.m > 1 ? out.row_stride : args.n;
  }
};

template <class G>
__global__ void __launch_bounds__(kSetupThreads, 1)
    setup_kernel(const __grid_constant__ GroupSetup<G> setup) {
  wait_for_predecessor();
  setup.run(blockIdx.x, threadIdx.x);
}

}  // namespace nvfp4::adapter
