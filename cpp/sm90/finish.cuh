// From accumulators to the output: the sum over a split K, then the epilogue.
#pragma once

#include "common/epilogue.cuh"
#include "sm90/multiply.cuh"

namespace nvfp4::sm90 {

// Warp w's rows are finished by block w % split of the cluster. The other blocks send it their
// accumulators, and it adds them in rank order, so the bits never vary.
template <class C>
struct SplitSum {
  static constexpr int kVectors = C::kTokens / 8;  // of four sums, per thread
  static constexpr int kWarpBytes = kVectors * 32 * sizeof(float4);

  static bool fits(int split) {
    return ceil_div(C::kMathWarps, split) * (split - 1) * kWarpBytes <=
           C::kPackedSlots * C::kPackedBytes + C::kPanelSlots * C::kPanelsBytes;
  }

  __device__ static void init(typename C::Shared& shared, int split) {
    const int owned_warps = ceil_div<int>(C::kMathWarps - blockIdx.x % split, split);
    shared.partial_sums_landed.init(1);
    shared.partial_sums_landed.arrive_and_expect_tx(owned_warps * (split - 1) * kWarpBytes);
  }

  // Returns whether this warp now holds whole sums.
  __device__ static bool reduce(typename C::Shared& shared, int split,
                                float (&sums)[kVectors * 4]) {
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), rank = blockIdx.x % split,
              owner = warp % split;
    float4* inbox = reinterpret_cast<float4*>(&shared) +
                    warp / split * (split - 1) * kVectors * 32 + threadIdx.x % 32;
    // The inbox overlays the rings, so every block must have left them. Warps that have exited
    // count as arrived.
    cute::cluster_arrive();
    cute::cluster_wait();
    if (rank != owner) {
      const float4* mine = inbox + (rank - (rank > owner)) * kVectors * 32;
      const uint32_t address = cute::set_block_rank(cute::cast_smem_ptr_to_uint(mine), owner);
      const uint32_t barrier =
          cute::set_block_rank(cute::cast_smem_ptr_to_uint(&shared.partial_sums_landed), owner);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        asm volatile(
            "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
            "[%5];" ::"r"(address + v * 512),
            "f"(sums[4 * v]), "f"(sums[4 * v + 1]), "f"(sums[4 * v + 2]), "f"(sums[4 * v + 3]),
            "r"(barrier)
            : "memory");
      }
      return false;
    }
    shared.partial_sums_landed.wait(0);
#pragma unroll 1
    for (int sender = 1; sender < split; ++sender, inbox += kVectors * 32) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const float4 part = inbox[v * 32];
        sums[4 * v] += part.x;
        sums[4 * v + 1] += part.y;
        sums[4 * v + 2] += part.z;
        sums[4 * v + 3] += part.w;
      }
    }
    return true;
  }
};

// Writes a thread's two output columns.
template <class C>
struct TileWriter {
  using Input = typename C::Input;
  ColumnTerms terms[2];  // by MMA row, like the sums
  float first_token_scale;

  __device__ TileWriter(const GemmArgs& args, const Work& work) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int column = min(work.first_row + thread_row(r), args.n - 1);
      terms[r] = ColumnTerms::load(args, work.batch, column, kDecodeCorrection<Input>);
    }
    first_token_scale = load_token_scale<Input>(args, work.batch, work.first_token);
  }

  __device__ void write(const GemmArgs& args, const Work& work,
                        float (&sums)[C::kTokens / 2]) const {
    const Output& out = args.out;
    const int column = work.first_row + first_thread_row();
    if (column >= args.n) return;
    const int token = work.first_token + threadIdx.x % 4 * 2;
    const int64_t index = output_index(out, work.batch, token, column);

    float token_scale = first_token_scale;
    if (kIsNvfp4<Input> && args.a.global_scale.row_stride != 0) {
      token_scale = 1;
      for_each_token(args.m - token, sums, [&](int offset, float& first, float& second) {
        const float scale = load_token_scale<Input>(args, work.batch, token + offset);
        first *= scale;
        second *= scale;
      });
    }
    auto store_all = [&](auto store) {
      for_each_token(args.m - token, sums, [&](int offset, float first, float second) {
        first = terms[0].apply(first, token_scale);
        second = terms[1].apply(second, token_scale);
        store(offset * out.row_stride,
              has_reversed_rows() ? float2{second, first} : float2{first, second});
      });
    };
    auto store_pairs = [&](auto* data, auto convert) {
      data += index;
      store_all([&](int64_t offset, float2 values) {
        *reinterpret_cast<decltype(convert(values))*>(data + offset) = convert(values);
      });
    };

    const int pair_bytes = out.type == FloatType::kFloat32 ? 8 : 4;
    const bool paired = column + 1 < args.n && out.column_stride == 1 &&
                        (out.row_stride | out.batch_stride) % 2 == 0 &&
                        (uintptr_t(out.data) & (pair_bytes - 1)) == 0;
    if (!paired) {
      store_all([&](int64_t offset, float2 values) {
        store_singly(out, index + offset, values, column + 1 < args.n);
      });
    } else if (out.type == FloatType::kBFloat16) {
      store_pairs(static_cast<__nv_bfloat16*>(out.data),
                  [](float2 values) { return __float22bfloat162_rn(values); });
    } else if (out.type == FloatType::kFloat16) {
      store_pairs(static_cast<__half*>(out.data),
                  [](float2 values) { return __float22half2_rn(values); });
    } else {
      store_pairs(static_cast<float*>(out.data), [](float2 values) { return values; });
    }
  }

 private:
  template <class Visit>
  __device__ static void for_each_token(int tokens_left, float (&sums)[C::kTokens / 2],
                                        Visit visit) {
#pragma unroll
    for (int i = 0; i < C::kTokens / 4; ++i) {
      const int offset = i / 2 * 8 + i % 2, sum = i / 2 * 4 + i % 2;
      if (offset < tokens_left) visit(offset, sums[sum], sums[sum + 2]);
    }
  }

  __device__ static void store_singly(const Output& out, int64_t index, float2 values, bool both) {
    store_output(out, index, values.x);
    if (both) store_output(out, index + out.column_stride, values.y);
  }
};

}  // namespace nvfp4::sm90
