// Includes CUTLASS, with its TMA descriptors routed through encode_tma().
#pragma once

#include "common/tma_encode.cuh"

#define CUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL
#define cuTensorMapEncodeTiled nvfp4::encode_tma
#include <cutlass/cuda_host_adapter.hpp>
#undef cuTensorMapEncodeTiled

// clang-format off: CUTLASS's headers depend on this order
#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
// clang-format on
