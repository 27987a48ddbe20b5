// ReLU and its gradient.
#include "cuda/pack.cuh"

namespace lrn_bn::cuda {
namespace {

constexpr int kPacksPerThread = 2;

template <class T>
LRN_BN_DEVICE Pack<T> rectify(const Pack<T> (&features)[1]) {
  Pack<T> result = {};
#pragma unroll
  for (int lane = 0; lane < kPackSize<T>; ++lane) {
    const T feature = features[0][lane];
    if constexpr (std::is_integral_v<T>) {
      result.fill(lane, feature > 0 ? feature : T{});
    } else {
      result.fill(lane, widen(feature) <= 0 ? T{} : feature);
    }
  }
  return result;
}

// A product, not a selection: a masked inf or NaN gradient gives NaN.
template <class T>
LRN_BN_DEVICE Pack<T> rectify(const Pack<T> (&features_and_gradients)[2]) {
  const Pack<T>& features = features_and_gradients[0];
  const Pack<T>& gradients = features_and_gradients[1];
  if constexpr (std::is_integral_v<T>) {
    Pack<T> result = {};
#pragma unroll
    for (int lane = 0; lane < kPackSize<T>; ++lane) {
      result.fill(lane, features[lane] > 0 ? gradients[lane] : T{});
    }
    return result;
  } else {
    Compute<T> result[kPackSize<T>];
#pragma unroll
    for (int lane = 0; lane < kPackSize<T>; ++lane) {
      result[lane] = widen(gradients[lane]) * (widen(features[lane]) > 0 ? 1.0f : 0.0f);
    }
    return narrow<T>(result);
  }
}

template <class T, int kTensors>
__global__ void __launch_bounds__(kBlock)
    relu_kernel(Inputs<T, kTensors> inputs, T* output, int64_t size) {
  Spot spots[kPacksPerThread];
#pragma unroll
  for (int i = 0; i < kPacksPerThread; ++i) {
    const int64_t pack = (int64_t{blockIdx.x} * kPacksPerThread + i) * kBlock + threadIdx.x;
    spots[i] = spot_before<T>(pack * kPackSize<T>, size);
  }
  Pack<T> packs[kPacksPerThread][kTensors];
  inputs.load(spots, packs);
#pragma unroll
  for (int i = 0; i < kPacksPerThread; ++i) store(output, spots[i], rectify(packs[i]));
}

template <class... Pointers>
void launch_relu(DType dtype, int64_t size, void* output, Context& context, Pointers... inputs) {
  with_any_type(dtype, [&](auto element) {
    using T = decltype(element);
    launch(relu_kernel<T, sizeof...(Pointers)>,
           {ceil_div(size, kBlock * kPacksPerThread * kPackSize<T>)}, context,
           make_inputs<T>(size, inputs...), static_cast<T*>(output), size);
  });
}

}  // namespace
}  // namespace lrn_bn::cuda

namespace lrn_bn::entries {

using namespace cuda;

void relu(const ReluArgs& args, Context& context) {
  launch_relu(args.dtype, args.size, args.output, context, args.features);
}

void relu_grad(const ReluGradArgs& args, Context& context) {
  launch_relu(args.dtype, args.size, args.output, context, args.features, args.gradients);
}

}  // namespace lrn_bn::entries
