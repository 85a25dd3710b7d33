// Two simulated CUDA devices: torch's CUDA backend, registered over CPU memory and CPU kernels.
// With -DSIMULATE_MPS it is one MPS device instead, which has no float64.
// The tensors really are on that device, so mixing devices raises and the real engine uses its device threads.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>

using namespace c10;
using at::Tensor;

#ifdef SIMULATE_MPS
#define BACKEND MPS
constexpr DeviceIndex kDevices = 1;
#else
#define BACKEND CUDA
constexpr DeviceIndex kDevices = 2;
#endif
// Some of torch's macros paste their argument, and this expands it first.
#define EXPANDED(macro, ...) macro(__VA_ARGS__)

constexpr DeviceType kType = DeviceType::BACKEND;
constexpr size_t kHeader = 64;  // holds a block's size, and keeps its values aligned
constexpr const char* kAssertMessage = "CUDA error: device-side assert triggered";

static thread_local DeviceIndex current_device = 0;
static std::atomic<long> kernels{0}, waits{0}, live_bytes{0}, peak_bytes{0};
static std::atomic<long> seeds[kDevices], offsets[kDevices];  // of each device's generator
static std::atomic<bool> waits_forbidden{false}, has_asserted{false};
static std::atomic<void (*)()> wait_listener{nullptr};

extern "C" {
long simulated_kernels() { return kernels; }
long simulated_waits() { return waits; }
long simulated_live_bytes() { return live_bytes; }
long simulated_peak_bytes() { return peak_bytes; }
long simulated_current_device() { return current_device; }
long simulated_seed(int index) { return seeds[index]; }
long simulated_offset(int index) { return offsets[index]; }
void simulated_set_generator(int index, long seed, long offset) { seeds[index] = seed, offsets[index] = offset; }
void simulated_set_device(int index) { current_device = index; }
void simulated_forbid_waits(int forbidden) { waits_forbidden = forbidden; }
void simulated_on_wait(void (*listener)()) { wait_listener = listener; }
}

// ---- Counting

// A kernel is simulated by copies to the CPU and back. A GPU would not make those, so they are not counted.
static thread_local int kernel_depth = 0;

struct InsideKernel {
  InsideKernel() { kernel_depth++; }
  ~InsideKernel() { kernel_depth--; }
};

static void count_kernel() {
  if (kernel_depth) return;
  TORCH_CHECK(!has_asserted, kAssertMessage);
  kernels++;
}

static void count_wait() {
  if (kernel_depth) return;
  TORCH_CHECK(!has_asserted, kAssertMessage);
  TORCH_CHECK(!waits_forbidden, "called a synchronizing CUDA operation");
  waits++;
  if (auto listener = wait_listener.load()) listener();
}

// ---- Devices and memory

static void select_device(Device device) {
  if (device.type() == kType && device.has_index()) current_device = device.index();
}

struct OnDevice {
  DeviceIndex before = current_device;

  explicit OnDevice(std::optional<Device> device) {
    if (device) select_device(*device);
  }
  ~OnDevice() { current_device = before; }
};

// Each device has one stream, and a kernel has finished by the time that it returns.
struct SimulatedGuard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return Device(kType, current_device); }
  void setDevice(Device device) const override { select_device(device); }
  void uncheckedSetDevice(Device device) const noexcept override { select_device(device); }

  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    select_device(device);
    return before;
  }

  Stream getStream(Device device) const override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }

  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return getStream(stream.device()); }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};

EXPANDED(C10_REGISTER_GUARD_IMPL, BACKEND, SimulatedGuard);

static void release(void* block) {
  if (!block) return;
  live_bytes -= *static_cast<long*>(block);
  free(block);
}

struct CountingAllocator final : Allocator {
  DataPtr allocate(size_t bytes) override {
    Device device(kType, current_device);
    if (!bytes) return {nullptr, nullptr, &release, device};
    size_t rounded = (bytes + kHeader - 1) / kHeader * kHeader;
    char* block = static_cast<char*>(aligned_alloc(kHeader, kHeader + rounded));
    *reinterpret_cast<long*>(block) = bytes;
    long now = (live_bytes += bytes);
    if (now > peak_bytes) peak_bytes = now;
    return {block + kHeader, block, &release, device};
  }

  void copy_data(void* target, const void* source, size_t bytes) const override { memcpy(target, source, bytes); }
};

static CountingAllocator allocator;
REGISTER_ALLOCATOR(kType, &allocator);

namespace at {
#ifdef SIMULATE_MPS
struct SimulatedHooks : MPSHooksInterface {
  void init() const override {}
  bool hasMPS() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Allocator* getMPSDeviceAllocator() const override { return &allocator; }
};
#else
struct SimulatedHooks : CUDAHooksInterface {
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex current_device() const override { return ::current_device; }
  DeviceIndex getCurrentDevice() const override { return ::current_device; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetDefaultCPUAllocator(); }
  Allocator* getCUDADeviceAllocator() const override { return &allocator; }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return detail::getDefaultCPUGenerator(); }
};
#endif

// This takes the place of torch's own function, which is why the library has to be loaded before torch.
namespace detail {
#ifdef SIMULATE_MPS
const MPSHooksInterface& getMPSHooks() {
#else
const CUDAHooksInterface& getCUDAHooks() {
#endif
  static auto* hooks = new SimulatedHooks();
  return *hooks;
}
}  // namespace detail
}  // namespace at

// ---- The operations that the CPU fallback is itself built from

static bool is_on_device(const Tensor& tensor) { return tensor.device().type() == kType; }

static ScalarType supported(std::optional<ScalarType> dtype) {
  TORCH_CHECK_TYPE(kType != kMPS || dtype_or_default(dtype) != kDouble,
                   "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.");
  return dtype_or_default(dtype);
}

static Tensor empty(IntArrayRef sizes, std::optional<ScalarType> dtype, std::optional<Layout>,
                    std::optional<Device> device, std::optional<bool>, std::optional<MemoryFormat> format) {
  OnDevice on(device);
  DispatchKeySet keys(DispatchKey::BACKEND);
  return at::detail::empty_generic(sizes, &allocator, keys, supported(dtype), format);
}

static Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, std::optional<ScalarType> dtype,
                            std::optional<Layout>, std::optional<Device> device, std::optional<bool>) {
  OnDevice on(device);
  DispatchKeySet keys(DispatchKey::BACKEND);
  return at::detail::empty_strided_generic(sizes, strides, &allocator, keys, supported(dtype));
}

// A CPU tensor over the same memory.
static Tensor on_host(const Tensor& tensor) {
  if (!is_on_device(tensor)) return tensor;
  // from_blob refuses the null pointer of an empty tensor.
  void* values = tensor.numel() ? const_cast<void*>(tensor.const_data_ptr()) : static_cast<void*>(&allocator);
  auto options = at::TensorOptions().dtype(tensor.dtype()).device(kCPU);
  auto alias = at::from_blob(values, tensor.sizes(), tensor.strides(), options);
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

static Tensor& copy_(Tensor& target, const Tensor& source, bool non_blocking) {
  count_kernel();
  bool crosses = is_on_device(target) != is_on_device(source);
  if (crosses && !non_blocking && target.numel()) count_wait();
  on_host(target).copy_(on_host(source));
  return target;
}

static Tensor copy_from(const Tensor& source, const Tensor& target, bool) {
  on_host(target).copy_(on_host(source));
  return target;
}

static const Tensor& resize_(const Tensor& tensor, IntArrayRef sizes, std::optional<MemoryFormat> format) {
  OnDevice on(tensor.device());
  auto* inner = tensor.unsafeGetTensorImpl();
  if (inner->sizes() == sizes && !format) return tensor;
  inner->set_sizes_contiguous(sizes);
  if (format) inner->empty_tensor_restride(*format);
  size_t needed = (inner->numel() + inner->storage_offset()) * tensor.element_size();
  auto& storage = inner->storage();
  if (inner->numel() && needed > storage.nbytes()) {
    auto larger = allocator.allocate(needed);
    if (storage.nbytes()) memcpy(larger.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(larger));
    storage.set_nbytes(needed);
  }
  return tensor;
}

static Tensor copy_from_and_resize(const Tensor& source, const Tensor& target) {
  target.resize_(source.sizes());
  return copy_from(source, target, false);
}

static Scalar item(const Tensor& tensor) {
  count_wait();
  return on_host(tensor).item();
}

static Tensor& set_storage(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  auto* inner = tensor.unsafeGetTensorImpl();
  inner->set_storage_keep_dtype(storage);
  if (strides.size() == sizes.size()) {
    inner->set_sizes_and_strides(sizes, strides, offset);
  } else {
    inner->set_sizes_contiguous(sizes);
    inner->set_storage_offset(offset);
  }
  return tensor;
}

// ---- Every other operation

// The operands' device. As on a GPU, the CPU may supply only scalars, indices and lengths.
static std::optional<Device> common_device(const std::string& name, ArrayRef<IValue> arguments) {
  std::optional<Device> device;
  bool has_cpu = false, has_two = false;
  auto see = [&](const Tensor& tensor) {
    if (!tensor.defined()) return;
    if (is_on_device(tensor)) {
      has_two |= device && *device != tensor.device();
      device = tensor.device();
    } else {
      has_cpu |= tensor.dim() > 0;
    }
  };
  for (auto& argument : arguments) {
    if (argument.isTensor()) see(argument.toTensor());
    if (argument.isTensorList())
      for (const Tensor& tensor : argument.toTensorVector()) see(tensor);
  }
  bool may_mix = kernel_depth || name.find("index") != name.npos || name.find("ctc") != name.npos;
  bool is_mixed = has_two || (device && has_cpu);
  TORCH_CHECK(may_mix || !is_mixed, "Expected all tensors to be on the same device, but found at least two (", name, ")");
  return device;
}

// The CPU needs values from the device for the result of these, for its size, or to see whether they failed.
static bool makes_the_cpu_wait(const std::string& name, ArrayRef<IValue> arguments) {
  for (auto start : {"nonzero", "equal", "masked_select", "unique", "_unique", "bincount", "repeat_interleave",
                     "_linalg_svd", "_linalg_eigh", "linalg_lstsq", "_linalg_check_errors"})
    if (name.starts_with(std::string("aten::") + start)) return true;
  if (name != "aten::index" && name != "aten::_index_put_impl_") return false;
  // A mask is turned into positions, and positions on the CPU are copied over. One number is simply filled in.
  bool is_fill = name != "aten::index" && arguments[1].toListRef().size() == 1 && arguments[2].toTensor().numel() == 1;
  for (auto& index : arguments[1].toListRef()) {
    if (!index.isTensor() || !index.toTensor().defined()) continue;
    if (!is_on_device(index.toTensor()) || (index.toTensor().scalar_type() == kBool && !is_fill)) return true;
  }
  return false;
}

// While this lives, the CPU's kernels draw the device's numbers. As on a GPU, those follow from a seed and an
// offset, and a generator of the CPU's is refused.
struct DeviceDraws {
  at::Generator cpu = at::detail::getDefaultCPUGenerator();
  Tensor before = cpu.get_state();

  DeviceDraws(const FunctionSchema& schema, torch::jit::Stack& stack, std::optional<Device> device) {
    auto position = schema.argumentIndexWithName("generator");
    bool has_own = position && !stack[stack.size() - schema.arguments().size() + *position].isNone();
    TORCH_CHECK(!has_own, "Expected a '", kType, "' device type for generator but found 'cpu'");
    auto index = device && device->has_index() ? device->index() : current_device;
    uint64_t offset = offsets[index] += 4;
    cpu.set_current_seed(((seeds[index] * 1000003ull + offset) * 0x9E3779B97F4A7C15ull) >> 32);
  }
  ~DeviceDraws() { cpu.set_state(before); }
};

static void return_to_device(const FunctionSchema& schema, torch::jit::Stack& stack, Device device) {
  size_t position = stack.size() - schema.returns().size();
  for (auto& declared : schema.returns()) {
    auto& result = stack[position++];
    bool is_on_cpu = result.isTensor() && result.toTensor().defined() && result.toTensor().is_cpu();
    if (is_on_cpu && !declared.alias_info()) result = result.toTensor().to(device);
  }
}

static void run_on_cpu(const OperatorHandle& op, torch::jit::Stack* stack) {
  auto& schema = op.schema();
  auto& name = schema.name();
  auto device = common_device(name, torch::jit::last(*stack, schema.arguments().size()));
  count_kernel();
  if (makes_the_cpu_wait(name, torch::jit::last(*stack, schema.arguments().size()))) count_wait();
  std::optional<DeviceDraws> draws;
  if (!kernel_depth && op.hasTag(at::Tag::nondeterministic_seeded)) draws.emplace(schema, *stack, device);
  InsideKernel inside;
  try {
    at::native::cpu_fallback(op, stack);
  } catch (const c10::Error&) {
    // A GPU checks these operands inside the kernel, and a failure there leaves the device unusable.
    if (name != "aten::binary_cross_entropy" && name != "aten::multinomial") throw;
    has_asserted = true;
    TORCH_CHECK(false, kAssertMessage);
  }
  if (device) return_to_device(schema, *stack, *device);
}

EXPANDED(TORCH_LIBRARY_IMPL, _, BACKEND, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

EXPANDED(TORCH_LIBRARY_IMPL, aten, BACKEND, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", copy_);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("resize_", resize_);
  library.impl("_local_scalar_dense", item);
  // Views must share their memory, which a trip to the CPU would not.
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("is_set_to", at::native::is_set_to);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(at::native::set_));
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  // These have generic versions, which torch would prefer to the fallback. On a GPU each is a kernel of its own.
  for (auto name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm", "add.Tensor",
                    "mul.Tensor", "sub.Tensor", "div.Tensor", "mm", "addmm", "sum.dim_IntList", "mean.dim"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}
