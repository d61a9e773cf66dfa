// Adds up a tile's partial sums in a fixed order, and turns them into outputs.
//
// The sums pass through shared memory, so that a thread ends with four neighbouring columns of each
// half of the tile. Its stores are then wide, and its loops can stay rolled, which keeps one kernel
// small with every activation and output type in it.
#pragma once

#include "common/flag.cuh"
#include "portable/sm80/mainloop.cuh"

namespace nvfp4::sm80 {

// Returns whether an array can be read and written four columns at a time.
inline bool has_aligned_fours(const Output& array, int columns) {
  const int bytes = array.type == FloatType::kFloat32 ? 16 : 8;
  return !array.data || (array.column_stride == 1 && uintptr_t(array.data) % bytes == 0 &&
                         (columns | array.row_stride | array.batch_stride) % 4 == 0);
}

// Returns whether a product has no activation, residual or tokens' scales, and an output of type T.
template <class T>
bool is_plain(const Args& args) {
  return args.activation.curve == Curve::kNone && !args.is_gated() && !args.residual.data &&
         !args.a.global_scale.data &&
         args.out.type == (kIsHalf<T> ? FloatType::kFloat16 : FloatType::kBFloat16) &&
         has_aligned_fours(args.out, args.n);
}

__device__ inline uint4 fetch_four(const Output& from, int64_t index) {
  if (from.type == FloatType::kFloat32) return static_cast<const uint4*>(from.data)[index >> 2];
  const uint2 bits = static_cast<const uint2*>(from.data)[index >> 2];
  return {bits.x, bits.y};
}

__device__ inline float4 to_floats(FloatType type, const uint4& bits) {
  if (type == FloatType::kFloat32) return bit_cast<float4>(bits);
  auto widen = [&](uint32_t two) {
    return type == FloatType::kFloat16 ? __half22float2(bit_cast<__half2>(two))
                                       : bit_cast<float2>(uint2{two << 16, two & 0xFFFF0000});
  };
  const float2 low = widen(bits.x), high = widen(bits.y);
  return {low.x, low.y, high.x, high.y};
}

__device__ inline void store_four(const Output& out, int64_t index, const float4& values) {
  auto store_as = [&](auto zero) {
    using Out = decltype(zero);
    static_cast<uint2*>(out.data)[index >> 2] = {rounded_bits<Out>(values.x, values.y),
                                                 rounded_bits<Out>(values.z, values.w)};
  };
  if (out.type == FloatType::kFloat32) static_cast<float4*>(out.data)[index >> 2] = values;
  if (out.type == FloatType::kFloat16) store_as(__half());
  if (out.type == FloatType::kBFloat16) store_as(__nv_bfloat16());
}

__device__ inline void add(float4& sums, const float4& more) {
  sums = {sums.x + more.x, sums.y + more.y, sums.z + more.z, sums.w + more.w};
}

// A tile's multipliers, biases and place, for which the mainloop has no registers.
template <class C>
struct alignas(16) Terms {
  ColumnTerms of_rows[C::kRows];
  float token_scales[C::kTokens];
  Work work;
};

// A thread's share of the raw inputs of Terms, which arrive ahead of the first stage.
template <class C>
class TermBits {
  static_assert(C::kTokens <= C::kThreads);
  static constexpr int kRows = ceil_div(C::kRows, C::kThreads);

 public:
  __device__ TermBits(const Args& args, const Work& work) {
    if (args.a.global_scale.data) {
      const int input_row = work.input_row(args, min(int(threadIdx.x), work.tokens - 1));
      token_ = fetch_bits(args.a.global_scale, work.input_batch(args), input_row);
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (row(i) >= C::kRows) break;
      const int column =
          work.column_of_half<C>(args, row(i) / C::kHalfRows) + row(i) % C::kHalfRows;
      rows_[i] = RowBits(args, work.batch, min(column, args.n - 1), is_of_up(args, i));
    }
  }

  __device__ void store(const Args& args, Terms<C>& terms) const {
    if (threadIdx.x < C::kTokens) {
      terms.token_scales[threadIdx.x] = to_float(args.a.global_scale, token_, 1);
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (row(i) >= C::kRows) break;
      terms.of_rows[row(i)] = rows_[i].terms(args, is_of_up(args, i), WeightsOf<C>::kCorrection);
    }
  }

 private:
  __device__ static unsigned row(int i) { return threadIdx.x + i * C::kThreads; }
  __device__ static bool is_of_up(const Args& args, int i) {
    return args.is_gated() && row(i) >= C::kHalfRows;
  }

  uint32_t token_ = 0;
  RowBits rows_[kRows];
};

// Where a CTA leaves its part of a split tile's sums. Each warp has a flag of its own.
template <class C>
struct Mailbox {
  static constexpr int kBytes = 128 + C::kRows * C::kTokens * sizeof(float);
  uint8_t* start;

  __device__ Mailbox(const Args& args, int index)
      : start(static_cast<uint8_t*>(args.workspace) + int64_t{index} * kBytes) {}
  __device__ uint64_t* flag() const {
    return reinterpret_cast<uint64_t*>(start) + threadIdx.x / 32;
  }
  __device__ float4* sums() const { return reinterpret_cast<float4*>(start + 128); }
};

template <class C>
class Epilogue {
  // The padding keeps a warp's writes in different banks.
  static constexpr int kPitch = C::kRows + 4, kCopyFloats = C::kTokens * kPitch;
  // In each pass, kAcross threads take one token.
  static constexpr int kAcross = C::kHalfRows / 4, kDown = C::kThreads / kAcross;
  static constexpr int kPasses = ceil_div(C::kTokens, kDown);

 public:
  static constexpr int kSharedBytes = C::kWarpsAlongK * kCopyFloats * sizeof(float);

  __device__ Epilogue(const Params& params, const Work& work, uint8_t* shared)
      : params_(params), args_(params.args), work_(work), sums_(reinterpret_cast<float*>(shared)) {}

  __device__ __forceinline__ void run(const WarpTile<C>& tile, const Terms<C>& terms) const {
    put(tile);
    __syncthreads();
    float4 sums[kPasses][2] = {};
    if (!add_partial_sums(sums)) return;
    if (params_.is_plain) return store_plain(sums, terms);
    for_each_cell([&](int pass, int half, int) {
      if (has(pass)) cell(pass, half) = sums[pass][half];
    });
    apply(terms);
#pragma unroll 1
    for (int half = 0; half < 2 - args_.is_gated(); ++half) {
      const int column = work_.column_of_half<C>(args_, half) + first_row();
      if (column >= args_.n) break;
      params_.has_aligned_fours ? store_fours(half, column) : store_singly(half, column);
    }
  }

 private:
  __device__ static int first_row() { return threadIdx.x % kAcross * 4; }
  __device__ static int token_in(int pass) { return threadIdx.x / kAcross + pass * kDown; }
  __device__ bool has(int pass) const { return token_in(pass) < work_.tokens; }
  // After put(), no other thread touches a thread's cells.
  __device__ float4& cell(int pass, int half, int copy = 0) const {
    return *reinterpret_cast<float4*>(sums_ + copy * kCopyFloats + token_in(pass) * kPitch +
                                      half * C::kHalfRows + first_row());
  }
  __device__ int64_t index_in(const Output& array, int pass, int column) const {
    return output_index(array, work_.batch, work_.first_token + token_in(pass), column);
  }

  __device__ __forceinline__ void put(const WarpTile<C>& tile) const {
    float* own =
        sums_ + tile.along_k() * kCopyFloats + threadIdx.x % 4 * 2 * kPitch + tile.first_row();
#pragma unroll
    for (int r = 0; r < tile.kRowTiles; ++r) {
#pragma unroll
      for (int i = 0; i < 4 * tile.kTokenTiles; ++i) {
        own[(i / 4 * 8 + i % 2) * kPitch + i / 2 % 2 * C::kHalfRows + 8 * r] =
            tile.sums[r][i / 4][i % 4];
      }
    }
  }

  template <class Body>
  __device__ __forceinline__ void for_each_cell(Body body) const {
#pragma unroll
    for (int i = 0; i < 2 * kPasses; ++i) {
      const int pass = i / 2, half = i % 2;
      body(pass, half, (token_in(pass) * 2 + half) * kAcross + first_row() / 4);
    }
  }

  // Adds the warps' sums, and then those of the other parts. Returns false if it sent them on.
  __device__ __forceinline__ bool add_partial_sums(float4 (&sums)[kPasses][2]) const {
    for_each_cell([&](int pass, int half, int) {
      if (!has(pass)) return;
      sums[pass][half] = cell(pass, half);
#pragma unroll
      for (int copy = 1; copy < C::kWarpsAlongK; ++copy)
        add(sums[pass][half], cell(pass, half, copy));
    });
    const int senders = work_.parts - 1;
    if (work_.part < senders) {
      const Mailbox<C> mailbox(args_, work_.first_mailbox + work_.part);
      for_each_cell([&](int pass, int half, int at) {
        if (has(pass)) __stcg(mailbox.sums() + at, sums[pass][half]);
      });
      publish_stores();
      set_flag(mailbox.flag());
      return false;
    }
    if (senders > 0) {
      take_flag(
          Mailbox<C>(args_, work_.first_mailbox + min(int(threadIdx.x % 32), senders - 1)).flag());
      __syncwarp();
      collect(sums, senders);
    }
    return true;
  }

  // The commonest case needs no further pass through shared memory, which matters if K is short.
  __device__ __forceinline__ void store_plain(const float4 (&sums)[kPasses][2],
                                              const Terms<C>& terms) const {
    using T = typename C::T;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = work_.first_column + half * C::kHalfRows + first_row();
      if (column >= args_.n) return;
      ColumnTerms own[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) own[i] = terms.of_rows[half * C::kHalfRows + first_row() + i];
      T* first = static_cast<T*>(args_.out.data) + index_in(args_.out, 0, column);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const float4& four = sums[pass][half];
        const uint2 bits = {rounded_bits<T>(own[0].apply(four.x, 1), own[1].apply(four.y, 1)),
                            rounded_bits<T>(own[2].apply(four.z, 1), own[3].apply(four.w, 1))};
        if (has(pass))
          *reinterpret_cast<uint2*>(first + pass * kDown * args_.out.row_stride) = bits;
      }
    }
  }

  // A small tile reads several mailboxes at once, because each read takes a round trip to L2.
  __device__ __forceinline__ void collect(float4 (&sums)[kPasses][2], int senders) const {
    constexpr int kAtOnce = std::max(1, 4 / kPasses);
#pragma unroll 1
    for (int first = 0; first < senders; first += kAtOnce) {
#pragma unroll
      for (int sender = first; sender < first + kAtOnce; ++sender) {
        const float4* theirs = Mailbox<C>(args_, work_.first_mailbox + sender).sums();
        for_each_cell([&](int pass, int half, int at) {
          add(sums[pass][half], has(pass) && sender < senders ? theirs[at] : float4{});
        });
      }
    }
  }

  // Applies the scales, the bias and any activation. A gated result ends in the first half.
  __device__ __forceinline__ void apply(const Terms<C>& terms) const {
    ColumnTerms own[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) own[i] = terms.of_rows[i / 4 * C::kHalfRows + first_row() + i % 4];
#pragma unroll 1
    for (int pass = 0; has(pass); ++pass) {
      const float4 first = cell(pass, 0), second = cell(pass, 1);
      float values[8] = {first.x,  first.y,  first.z,  first.w,
                         second.x, second.y, second.z, second.w};
#pragma unroll
      for (int i = 0; i < 8; ++i)
        values[i] = own[i].apply(values[i], terms.token_scales[token_in(pass)]);
      const Activation& activation = args_.activation;
      activation.with_curve([&](auto curve) {
        if (args_.is_gated()) {
#pragma unroll
          for (int i = 0; i < 4; ++i) values[i] = activation.gated<curve>(values[i], values[i + 4]);
        } else {
#pragma unroll
          for (int i = 0; i < 8; ++i) values[i] = activation.of<curve>(values[i]);
        }
      });
      cell(pass, 0) = {values[0], values[1], values[2], values[3]};
      cell(pass, 1) = {values[4], values[5], values[6], values[7]};
    }
  }

  __device__ __forceinline__ void store_fours(int half, int column) const {
    // The residual may be the output itself, so the compiler would not fetch ahead of a store.
    constexpr int kAhead = std::min(kPasses, 8);
    const Output& residual = args_.residual;
#pragma unroll 1
    for (int first = 0; has(first); first += kAhead) {
      if (residual.data) {
        uint4 bits[kAhead] = {};
#pragma unroll
        for (int i = 0; i < kAhead; ++i) {
          if (has(first + i)) bits[i] = fetch_four(residual, index_in(residual, first + i, column));
        }
#pragma unroll
        for (int i = 0; i < kAhead; ++i) {
          if (has(first + i)) add(cell(first + i, half), to_floats(residual.type, bits[i]));
        }
      }
#pragma unroll 2
      for (int pass = first; pass < first + kAhead && has(pass); ++pass) {
        store_four(args_.out, index_in(args_.out, pass, column), cell(pass, half));
      }
    }
  }

  __device__ __forceinline__ void store_singly(int half, int column) const {
#pragma unroll 1
    for (int pass = 0; has(pass); ++pass) {
#pragma unroll 1
      for (int i = 0; i < 4 && column + i < args_.n; ++i) {
        float value = (&cell(pass, half).x)[i];
        const int token = work_.first_token + token_in(pass);
        if (args_.residual.data)
          value += load_element(args_.residual, work_.batch, token, column + i);
        store_output(args_.out, index_in(args_.out, pass, column + i), value);
      }
    }
  }

  const Params& params_;
  const Args& args_;
  const Work work_;
  float* sums_;
};

}  // namespace nvfp4::sm80
