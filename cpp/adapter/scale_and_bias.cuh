// A node of CUTLASS's epilogue visitor tree that applies global scales, alpha and bias.
//
// CUTLASS's own broadcast nodes fix each input's type and stride at compile time, which would cost
// a conversion kernel or a build for each combination. This node reads them as our kernels do.
#pragma once

#include "adapter/cutlass.cuh"
#include "common/barrier.cuh"
#include "common/epilogue.cuh"

namespace nvfp4::adapter {

// Under kSwapped the weights lie along CUTLASS's M axis, and the tokens along its N.
template <class CtaTile, bool kSwapped>
struct ScaleAndBias {
  static constexpr int kTokenAxis = kSwapped, kColumnAxis = !kSwapped;
  static constexpr int kTokens = cute::size<kTokenAxis>(CtaTile{});
  static constexpr int kColumns = cute::size<kColumnAxis>(CtaTile{});

  struct SharedStorage {
    alignas(16) ColumnTerms terms[kColumns];
    alignas(16) float token_scales[kTokens];
  };
  using Arguments = GemmArgs;
  using Params = GemmArgs;

  template <class... Ignored>
  static constexpr Params to_underlying_arguments(const cute::Shape<int, int, int, int>&,
                                                  const Arguments& args, Ignored...) {
    return args;
  }
  template <class... Ignored>
  static bool can_implement(const Ignored&...) {
    return true;
  }
  template <class... Ignored>
  static size_t get_workspace_size(const Ignored&...) {
    return 0;
  }
  template <class... Ignored>
  static cutlass::Status initialize_workspace(const Ignored&...) {
    return cutlass::Status::kSuccess;
  }

  const Params* params = nullptr;
  SharedStorage* shared = nullptr;

  ScaleAndBias() = default;
  CUTLASS_HOST_DEVICE ScaleAndBias(const Params& params, const SharedStorage& shared)
      : params(&params), shared(const_cast<SharedStorage*>(&shared)) {}

  CUTLASS_DEVICE bool is_producer_load_needed() const { return false; }
  CUTLASS_DEVICE bool is_C_load_needed() const { return false; }
  template <class LoadArgs>
  CUTLASS_DEVICE auto get_producer_load_callbacks(const LoadArgs&) {
    return cutlass::epilogue::fusion::EmptyProducerLoadCallbacks{};
  }

  template <int kThreads, class Coordinates>
  struct Callbacks : cutlass::epilogue::fusion::EmptyConsumerStoreCallbacks {
    const GemmArgs& args;
    SharedStorage& shared;
    Coordinates coordinates;          // of the thread's elements, counted from its first
    int thread_token, thread_column;  // that first element, within the tile
    int batch, first_token, first_column, thread;

    // The collective synchronizes after this, and again after its last visit to the tile. Those
    // barriers are CUTLASS's own, so a compiler fence stands between them and each use of `shared`.
    CUTLASS_DEVICE bool begin_sync_needed() const { return true; }
    CUTLASS_DEVICE void begin() {
      compiler_fence();
      for (int i = thread; i < kColumns; i += kThreads) {
        shared.terms[i] = ColumnBits(args, batch, min(first_column + i, args.n - 1)).terms(args);
      }
      for (int i = thread; i < kTokens; i += kThreads) {
        shared.token_scales[i] =
            load_float(args.a.global_scale, batch, min(first_token + i, args.m - 1), 1.f);
      }
      compiler_fence();
    }
    CUTLASS_DEVICE void begin_loop(int, int) { compiler_fence(); }

    template <int kSize>
    CUTLASS_DEVICE cutlass::Array<float, kSize> visit(const cutlass::Array<float, kSize>& sums,
                                                      int vector, int part_m, int part_n) {
      using cute::_;
      const auto part = coordinates(_, _, _, part_m, part_n);
      cutlass::Array<float, kSize> results;
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const auto at = part(vector * kSize + i);
        results[i] = shared.terms[thread_column + cute::get<kColumnAxis>(at)].apply(
            sums[i], shared.token_scales[thread_token + cute::get<kTokenAxis>(at)]);
      }
      compiler_fence();
      return results;
    }
  };

  template <bool kReferenceSource, class StoreArgs>
  CUTLASS_DEVICE auto get_consumer_store_callbacks(const StoreArgs& store) {
    using cute::get;
    constexpr int kThreads = decltype(cute::size(store.tiled_copy))::value;
    // A residue is the distance to the problem's end, from the tile's corner or from the thread's.
    const auto in_tile = store.residue_cD - store.residue_tCcD;
    return Callbacks<kThreads, decltype(store.tCcD)>{
        {},
        *params,
        *shared,
        store.tCcD,
        int(get<kTokenAxis>(in_tile)),
        int(get<kColumnAxis>(in_tile)),
        min(int(get<3>(store.tile_coord_mnkl)), params->batch - 1),
        params->m - int(get<kTokenAxis>(store.residue_cD)),
        params->n - int(get<kColumnAxis>(store.residue_cD)),
        store.thread_idx};
  }
};

}  // namespace nvfp4::adapter
