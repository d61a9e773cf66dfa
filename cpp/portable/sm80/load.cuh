// Fills the ring by cp.async. Whatever lies past the end of K is filled with zeros. Rows and tokens
// past the edge keep stale bytes, whose sums are never stored.
#pragma once

#include "portable/sm80/schedule.cuh"

namespace nvfp4::sm80 {

// Copies kBytes, or writes zeros if the source is not inside its operand. Does nothing unless
// `is_wanted`. The hint makes L2 fetch whole lines, whose rest a later stage or another CTA needs.
template <int kBytes>
__device__ inline void copy_async(uint32_t to, const uint8_t* from, bool is_inside,
                                  bool is_wanted) {
#define NVFP4_COPY(cache)                                                                     \
  asm volatile(                                                                               \
      "{ .reg .pred zeros, wanted; setp.eq.u32 zeros, %3, 0; setp.ne.u32 wanted, %4, 0;"      \
      "@wanted cp.async." cache ".shared.global.L2::128B [%0], [%1], %2, zeros; }" ::"r"(to), \
      "l"(from), "n"(kBytes), "r"(int(is_inside)), "r"(int(is_wanted)))
  if constexpr (kBytes == 16) {
    NVFP4_COPY("cg");
  } else {
    NVFP4_COPY("ca");
  }
#undef NVFP4_COPY
}

// Copies a word, of which only the first `bytes` are read. The rest are zeros.
__device__ inline void copy_partial_word(uint32_t to, const uint8_t* from, int bytes,
                                         bool is_wanted) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.u32 wanted, %3, 0;"
      "@wanted cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2; }" ::"r"(to),
      "l"(from), "r"(min(max(bytes, 0), 4)), "r"(int(is_wanted)));
}

// Waits until at most this many of the thread's latest groups of copies are unfinished.
template <int kAtMost = kMostStages - 2>
__device__ inline void wait_for_copies(int unfinished) {
  asm volatile("cp.async.wait_group %0;" ::"n"(kAtMost) : "memory");
  if constexpr (kAtMost > 0) {
    if (unfinished < kAtMost) wait_for_copies<kAtMost - 1>(unfinished);
  }
}

// Returns whether rows of codes are not whole 16-byte units, or rows of scales not whole words.
inline bool has_ragged_rows(const Args& args) {
  auto is_ragged = [](const Operand& each) {
    const Scales& scales = each.scales;
    return (uintptr_t(each.data) | each.row_stride | each.batch_stride) % 16 ||
           (uintptr_t(scales.data) | scales.row_stride_1 | scales.batch_stride) % 4;
  };
  return args.k % kPanel || is_ragged(args.b) || is_ragged(args.up);
}

// Divides kRows rows of kUnits units among a CTA. A thread copies the same unit of several rows.
template <int kRows, int kUnits, int kThreads>
struct Spread {
  static constexpr int kRowStep = kThreads / kUnits, kCopies = ceil_div(kRows, kRowStep);

  __device__ static int unit() { return threadIdx.x % kUnits; }
  __device__ static int row(int copy) { return threadIdx.x / kUnits + copy * kRowStep; }
  __device__ static bool has(int copy) {
    return (copy + 1) * kRowStep <= kRows || row(copy) < kRows;
  }
};

// A thread's share of the copies. A stage is load_burst() for each of its bursts, and then
// commit().
template <class C, bool kRagged>
class Loader {
  using Codes = Spread<C::kHalfRows, C::kCodeRowBytes / 16, C::kThreads>;
  using ScaleWords = Spread<C::kHalfRows, C::kPanels, C::kThreads>;
  using Tokens = Spread<C::kTokens, kPanel / 8, C::kThreads>;  // This is of each panel.
  static_assert(Codes::kRowStep % 4 == 0 && Tokens::kRowStep % 2 == 0,
                "a thread's rows must have the same swizzle");

 public:
  __device__ Loader(const Params& params, const Work& work, const uint8_t* ring) : params_(params) {
    const Args& args = params.args;
    const uint32_t start = __cvta_generic_to_shared(ring);
    codes_to_ = pinned(start + C::code_offset(Codes::row(0), Codes::unit() * 16));
    scales_to_ = pinned(start + C::scale_offset(ScaleWords::row(0), ScaleWords::unit() * 4));
    tokens_to_ = pinned(start + C::token_offset(Tokens::row(0), Tokens::unit() * 16));
    const int k = work.end_k - work.first_k;
    const unsigned panel = work.first_k / kPanel;
    codes_k_left_ = pinned(k - Codes::unit() * (C::kIsFp8 ? 16 : 32));
    scales_k_left_ = C::kHasScales ? pinned(k - ScaleWords::unit() * kPanel) : 0;
    tokens_k_left_ = pinned(k - Tokens::unit() * 8);
    tokens_left_ = pinned(work.tokens - Tokens::row(0));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Operand& weights = work.weights(args, half);
      const int column = work.column_of_half<C>(args, half);
      rows_left_[half] = pinned(min(args.n - column, C::kHalfRows) - Codes::row(0));
      codes_[half] = pinned(weights.row(work.batch, column + Codes::row(0)) +
                            (panel * C::kPanelCodeBytes + Codes::unit() * 16));
#pragma unroll
      for (int copy = 0; copy < ScaleWords::kCopies; ++copy) {
        if (!C::kHasScales) break;
        scales_[half][copy] =
            pinned(weights.scales.row(work.batch, min(column + ScaleWords::row(copy), args.n - 1)) +
                   uint64_t{panel + ScaleWords::unit()} * weights.scales.group_stride);
      }
    }
    tokens_ =
        args.a.row(work.input_batch(args), 0) + (int64_t{work.first_k} * 2 + Tokens::unit() * 16);
#pragma unroll
    for (int copy = 0; copy < Tokens::kCopies; ++copy) {
      token_rows_[copy] = pinned(work.input_row(args, min(Tokens::row(copy), work.tokens - 1)));
    }
  }

  // Issues this burst of a stage's copies. Both numbers must be known when it is compiled.
  __device__ __forceinline__ void load_burst(unsigned stage, int burst, int bursts) const {
    constexpr int kCopies =
        2 * (C::kHasScales * ScaleWords::kCopies + Codes::kCopies) + Tokens::kCopies * C::kPanels;
    int index = 0;
    auto is_due = [&] { return index++ * bursts / kCopies == burst; };
    for_each_copy<ScaleWords>([&](int half, int copy) {
      if (C::kHasScales && is_due()) load_scales(stage, half, copy);
    });
    for_each_copy<Codes>([&](int half, int copy) {
      if (is_due()) load_codes(stage, half, copy);
    });
#pragma unroll
    for (int i = 0; i < Tokens::kCopies * C::kPanels; ++i) {
      if (is_due()) load_token(stage, i / C::kPanels, i % C::kPanels);
    }
  }

  __device__ void commit() {
    asm volatile("cp.async.commit_group;");
    for (int* left : {&codes_k_left_, &scales_k_left_, &tokens_k_left_}) *left -= C::kDepth;
    // Unless they are pinned, the compiler gives each copy a pointer of its own, and spills.
    tokens_ = pinned(tokens_ + C::kTokenBytes);
    for (const uint8_t*& each : codes_) each = pinned(each + C::kCodeRowBytes);
    for_each_copy<ScaleWords>([&](int half, int copy) {
      scales_[half][copy] += C::kPanels * params_.args.b.scales.group_stride;
    });
  }

 private:
  template <class Of, class Body>
  __device__ __forceinline__ static void for_each_copy(Body body) {
#pragma unroll
    for (int i = 0; i < 2 * Of::kCopies; ++i) body(i / Of::kCopies, i % Of::kCopies);
  }

  __device__ bool has_row(int half, int copy) const {
    return copy * Codes::kRowStep < rows_left_[half];
  }
  __device__ const uint8_t* codes(int half, int copy) const {
    // FP8 weights have no gate, so their halves share a stride and the registers that hold it.
    return codes_[half] + copy * (Codes::kRowStep * params_.row_strides[C::kIsFp8 ? 0 : half]);
  }

  __device__ __forceinline__ void load_codes(unsigned stage, int half, int copy) const {
    constexpr int kBytes = kRagged ? 8 : 16;
    const int row = half * C::kHalfRows + copy * Codes::kRowStep;
#pragma unroll
    for (int byte = 0; byte < 16; byte += kBytes) {
      copy_async<kBytes>(codes_to_ + stage + row * C::kCodeRowBytes + byte,
                         codes(half, copy) + byte, codes_k_left_ > 2 * byte, has_row(half, copy));
    }
  }

  __device__ __forceinline__ void load_scales(unsigned stage, int half, int copy) const {
    const int row = half * C::kHalfRows + copy * ScaleWords::kRowStep;
    const uint32_t to = scales_to_ + stage + row * C::kScaleRowBytes;
    // A ragged row may start within a word, and so may a panel of FP8 that shares its scale.
    const int before = kRagged || C::kIsFp8 ? uintptr_t(scales_[half][copy]) % 4 : 0;
    const uint8_t* word = scales_[half][copy] - before;
    if constexpr (kRagged) {
      // The padding of blocked scales may be NaN, so no byte past the end of K may be read.
      const int bytes = before + (scales_k_left_ >> 4);
      const bool is_last = ScaleWords::unit() == C::kPanels - 1;
      copy_partial_word(to, word, bytes, ScaleWords::has(copy));
      copy_partial_word(to + 4, word + 4, bytes - 4, ScaleWords::has(copy) && is_last && before);
    } else {
      copy_async<4>(to, word, scales_k_left_ > 0, ScaleWords::has(copy));
    }
  }

  __device__ __forceinline__ void load_token(unsigned stage, int copy, int panel) const {
    const int token = copy * Tokens::kRowStep, byte = panel * kPanel * 2;
    copy_async<16>(tokens_to_ + stage + token * C::kTokenBytes + byte,
                   tokens_ + token_rows_[copy] * params_.args.a.row_stride + byte,
                   tokens_k_left_ > panel * kPanel, token < tokens_left_);
  }

  const Params& params_;
  // Each of these counts the values of K from the thread's unit of the next stage to the end.
  int codes_k_left_, scales_k_left_, tokens_k_left_;
  int tokens_left_, rows_left_[2];
  uint32_t codes_to_, scales_to_, tokens_to_, token_rows_[Tokens::kCopies];
  const uint8_t *codes_[2], *scales_[2][ScaleWords::kCopies] = {}, *tokens_;
};

}  // namespace nvfp4::sm80
