// Multiplies one bf16 token by NVFP4 weights from C++, and checks the result on the host.
#include <cstdio>
#include <cstdlib>

#include "portable/gemv.cuh"

constexpr int kN = 256, kK = 1024;
constexpr float kCodeValues[16] = {0, .5, 1, 1.5, 2, 3, 4, 6, 0, -.5, -1, -1.5, -2, -3, -4, -6};

struct alignas(16) Buffers {
  uint8_t codes[kN][kK / 2];    // The low nibble of a byte is the earlier value.
  uint8_t scales[kN][kK / 16];  // These are e4m3, in the linear layout.
  __nv_bfloat16 token[kK];
  float out[kN];
};

void check(nvfp4::Status failure) {
  if (!failure) return;
  std::fprintf(stderr, "%s\n", failure);
  std::exit(1);
}

int main() {
  Buffers* data;
  check(nvfp4::to_status(cudaMallocManaged(&data, sizeof(Buffers))));
  float expected[kN] = {};
  for (int k = 0; k < kK; ++k) data->token[k] = float(std::rand() % 7 - 3);
  for (int n = 0; n < kN; ++n) {
    for (uint8_t& scale : data->scales[n]) scale = std::rand() % 2 ? 0x40 : 0x38;  // 2 or 1
    for (uint8_t& pair : data->codes[n]) pair = std::rand() % 256;
    for (int k = 0; k < kK; ++k) {
      const float code = kCodeValues[data->codes[n][k / 2] >> k % 2 * 4 & 15];
      expected[n] += code * (data->scales[n][k / 16] == 0x40 ? 2 : 1) * float(data->token[k]);
    }
  }

  nvfp4::gemv::Args args = {};  // An optional operand that stays null is absent.
  args.a = {reinterpret_cast<uint8_t*>(data->token), kK * 2};
  args.b = {data->codes[0], kK / 2};
  args.b.scales = {data->scales[0], 0, kK / 16, 32 * kK / 16, 128 * kK / 16, 4};
  args.out = {data->out, 0, kN, 1, nvfp4::FloatType::kFloat32};
  args.m = args.batch = 1;
  args.n = kN;
  args.k = kK;
  args.host_alpha = 1;
  args.warps = 8;
  check(nvfp4::to_status(
      cudaDeviceGetAttribute(&args.queue.sm_count, cudaDevAttrMultiProcessorCount, 0)));
  check(nvfp4::gemv::run<__nv_bfloat16>(args));
  check(nvfp4::to_status(cudaDeviceSynchronize()));

  // Every sum is a small multiple of 0.5, which fp32 holds exactly.
  if (!std::equal(expected, expected + kN, data->out)) check("The outputs differ from the host's.");
  std::printf("All %d outputs match.\n", kN);
}
