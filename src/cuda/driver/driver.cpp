#include "cuda/driver/driver.h"

#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "cuda/driver/shared_library.h"
#include "support/error.h"

namespace hotpass::cuda {
namespace {

// Constants and structures of the driver's ABI.
constexpr int kDeviceSharedLimit = 97;
constexpr int kFunctionStaticShared = 1;
constexpr int kFunctionDynamicSharedLimit = 8;
constexpr int kLaunchProgrammaticSerialization = 6;
constexpr unsigned kStreamNonBlocking = 1;
constexpr unsigned kHostMemoryPortable = 1;
constexpr int kCaptureRelaxed = 2;
constexpr int kCaptureActive = 1;
constexpr int kMapUint16 = 1;
constexpr int kMapNoInterleave = 0;
constexpr int kMapSwizzle128 = 3;
constexpr int kMapPromote128 = 2;
constexpr int kMapFillZeros = 0;

struct LaunchAttribute {
  int id;
  alignas(8) std::array<int, 16> value;
};

struct LaunchConfig {
  Dim grid, block;
  unsigned shared_bytes;
  Stream stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct KernelNode {
  void* function;
  Dim grid, block;
  unsigned shared_bytes;
  void** arguments;
  void** extra;
};

struct Api {
  Library library{"libcuda.so.1"};
  int (*init)(unsigned) = library.require("cuInit");
  int (*error_name)(int, const char**) = library.require("cuGetErrorName");
  int (*error_text)(int, const char**) = library.require("cuGetErrorString");
  int (*device_count)(int*) = library.require("cuDeviceGetCount");
  int (*get_device)(int*, int) = library.require("cuDeviceGet");
  int (*device_attribute)(int*, int, int) = library.require("cuDeviceGetAttribute");
  int (*retain_context)(void**, int) = library.require("cuDevicePrimaryCtxRetain");
  int (*get_context)(void**) = library.require("cuCtxGetCurrent");
  int (*set_context)(void*) = library.require("cuCtxSetCurrent");
  int (*load_module)(void**, const void*) = library.require("cuModuleLoadData");
  int (*get_function)(void**, void*, const char*) = library.require("cuModuleGetFunction");
  int (*get_function_attribute)(int*, int, void*) = library.require("cuFuncGetAttribute");
  int (*set_function_attribute)(void*, int, int) = library.require("cuFuncSetAttribute");
  int (*launch)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Stream,
                void**, void**) = library.require("cuLaunchKernel");
  int (*fill_words)(void*, unsigned, size_t, Stream) = library.require("cuMemsetD32Async");
  int (*allocate_pinned)(void**, size_t, unsigned) = library.require("cuMemHostAlloc");
  int (*copy_to_host)(void*, const void*, size_t, Stream) = library.require("cuMemcpyDtoHAsync_v2");
  int (*is_capturing)(Stream, int*) = library.require("cuStreamIsCapturing");
  int (*create_stream)(Stream*, unsigned) = library.require("cuStreamCreate");
  int (*begin_capture)(Stream, int) = library.require("cuStreamBeginCapture_v2");
  int (*end_capture)(Stream, void**) = library.require("cuStreamEndCapture");
  int (*describe_capture)(Stream, int*, uint64_t*, void**, void* const**,
                          size_t*) = library.require("cuStreamGetCaptureInfo_v2");
  int (*list_nodes)(void*, void**, size_t*) = library.require("cuGraphGetNodes");
  int (*instantiate)(void**, void*, uint64_t) = library.require("cuGraphInstantiateWithFlags");
  int (*update_kernel)(void*, void*,
                       const KernelNode*) = library.require("cuGraphExecKernelNodeSetParams");
  int (*launch_graph)(void*, Stream) = library.require("cuGraphLaunch");
  int (*destroy_graph)(void*) = library.require("cuGraphDestroy");
  int (*destroy_executable)(void*) = library.require("cuGraphExecDestroy");
  int (*create_event)(void**, unsigned) = library.require("cuEventCreate");
  int (*destroy_event)(void*) = library.require("cuEventDestroy_v2");
  int (*record_event)(void*, Stream) = library.require("cuEventRecord");
  int (*await_event)(void*) = library.require("cuEventSynchronize");
  int (*elapsed)(float*, void*, void*) = library.require("cuEventElapsedTime");
  // Drivers before CUDA 12 may lack these two.
  int (*launch_configured)(const LaunchConfig*, void*, void**,
                           void**) = library.find("cuLaunchKernelEx");
  int (*encode_map)(TensorMap*, int, uint32_t, void*, const int64_t*, const int64_t*,
                    const uint32_t*, const uint32_t*, int, int, int,
                    int) = library.find("cuTensorMapEncodeTiled");
};

const Api& api() {
  static const Api instance;
  return instance;
}

template <class... Parts> void check(int result, const Parts&... action) {
  if (result == 0) return;
  const char* name = nullptr;
  const char* text = nullptr;
  api().error_name(result, &name);
  api().error_text(result, &text);
  fail("CUDA could not ", action..., ": ", text ? text : "unknown error", " (",
       name ? name : str(result), ")");
}

int attribute_of(int handle, int attribute) {
  int value = 0;
  check(api().device_attribute(&value, attribute, handle), "describe a device");
  return value;
}

struct Device {
  int handle = 0;
  int shared_limit = 0;
  // A context takes device memory, so it is only made for a device that is used.
  std::once_flag retained;
  void* context = nullptr;
};

std::vector<Device> list_devices() {
  check(api().init(0), "start");
  int count = 0;
  check(api().device_count(&count), "count the devices");
  std::vector<Device> devices(count);
  for (int index = 0; index < count; ++index) {
    Device& device = devices[index];
    check(api().get_device(&device.handle, index), "open device ", index);
    device.shared_limit = attribute_of(device.handle, kDeviceSharedLimit);
  }
  return devices;
}

Device& device_at(int index) {
  static std::vector<Device> devices = list_devices();
  HOTPASS_CHECK(index >= 0 && static_cast<size_t>(index) < devices.size(),
                "there is no CUDA device ", index, ": the driver sees ", devices.size());
  return devices[index];
}

/// Makes a device current for a scope.
class DeviceScope {
public:
  explicit DeviceScope(int device) {
    device_at(device); // Starts the driver.
    check(api().get_context(&previous_), "read the current context");
    make_current(device);
  }
  ~DeviceScope() { api().set_context(previous_); }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

private:
  void* previous_ = nullptr;
};

} // namespace

void** arguments_of(const KernelCall& call) {
  thread_local std::vector<void*> arguments;
  arguments.clear();
  for (size_t k = 0; k < call.words.size(); k += k == 0 ? call.first_words : 1)
    arguments.push_back(const_cast<void*>(static_cast<const void*>(&call.words[k])));
  return arguments.data();
}

void make_current(int device) {
  Device& target = device_at(device);
  std::call_once(target.retained, [&] {
    check(api().retain_context(&target.context, target.handle), "open device ", device);
  });
  void* current = nullptr;
  check(api().get_context(&current), "read the current context");
  if (current != target.context) check(api().set_context(target.context), "use device ", device);
}

Module::Module(int device, std::string_view image) : device_(device) {
  const DeviceScope scope(device);
  const std::string terminated(image); // The driver reads PTX up to a NUL.
  check(api().load_module(&handle_, terminated.c_str()), "load a compiled kernel");
}

void* Module::function(const std::string& name) const {
  const DeviceScope scope(device_);
  void* function = nullptr;
  check(api().get_function(&function, handle_, name.c_str()), "find the kernel ", name);
  int fixed = 0;
  check(api().get_function_attribute(&fixed, kFunctionStaticShared, function), "describe ", name);
  const int rest = device_at(device_).shared_limit - fixed;
  if (rest > 0)
    check(api().set_function_attribute(function, kFunctionDynamicSharedLimit, rest),
          "give shared memory to ", name);
  return function;
}

void launch(const KernelCall& call, Stream stream) {
  void** arguments = arguments_of(call);
  if (!call.is_dependent_launch) {
    return check(api().launch(call.function, call.grid.x, call.grid.y, call.grid.z, call.block.x,
                              call.block.y, call.block.z, call.shared_bytes, stream, arguments,
                              nullptr),
                 "launch a kernel");
  }
  HOTPASS_CHECK(api().launch_configured,
                "programmatic dependent launches need a driver for CUDA 12 or later");
  const LaunchAttribute overlap{kLaunchProgrammaticSerialization, {1}};
  const LaunchConfig config{call.grid, call.block, call.shared_bytes, stream, &overlap, 1};
  check(api().launch_configured(&config, call.function, arguments, nullptr), "launch a kernel");
}

void clear_words(void* first, size_t count, Stream stream) {
  check(api().fill_words(first, 0, count, stream), "clear a counter");
}

void* pinned_memory(size_t bytes) {
  void* memory = nullptr;
  check(api().allocate_pinned(&memory, bytes, kHostMemoryPortable), "pin memory");
  return memory;
}

void copy_to_host(void* pinned, const void* from, size_t bytes, Stream stream) {
  check(api().copy_to_host(pinned, from, bytes, stream), "copy to the host");
}

bool is_capturing(Stream stream) {
  int status = 0;
  check(api().is_capturing(stream, &status), "query a stream");
  return status != 0;
}

Stream capture_stream_for(Stream stream) {
  static std::mutex mutex;
  static std::map<std::pair<void*, Stream>, Stream> streams;
  void* context = nullptr;
  check(api().get_context(&context), "read the current context");
  const std::scoped_lock lock(mutex);
  Stream& own = streams[{context, stream}];
  if (own == nullptr) check(api().create_stream(&own, kStreamNonBlocking), "create a stream");
  return own;
}

CudaGraph::CudaGraph(Stream stream) : stream_(stream) {
  check(api().begin_capture(stream, kCaptureRelaxed), "capture a stream");
}

CudaGraph::~CudaGraph() {
  if (stream_) api().end_capture(*stream_, &graph_);
  if (executable_ != nullptr) api().destroy_executable(executable_);
  if (graph_ != nullptr) api().destroy_graph(graph_);
}

size_t CudaGraph::size() const {
  int status = 0;
  void* graph = nullptr;
  size_t count = 0;
  check(api().describe_capture(stream_.value(), &status, nullptr, &graph, nullptr, nullptr),
        "query a stream");
  HOTPASS_CHECK(status == kCaptureActive, "a capture has been interrupted");
  check(api().list_nodes(graph, nullptr, &count), "count the nodes of a graph");
  return count;
}

CudaGraph::Node CudaGraph::last_node() const {
  int status = 0;
  void* const* nodes = nullptr;
  size_t count = 0;
  check(api().describe_capture(stream_.value(), &status, nullptr, nullptr, &nodes, &count),
        "query a stream");
  HOTPASS_CHECK(count == 1, "a capture has been interrupted");
  return nodes[0];
}

void CudaGraph::finish() {
  check(api().end_capture(std::exchange(stream_, std::nullopt).value(), &graph_), "end a capture");
  check(api().instantiate(&executable_, graph_, 0), "build a graph");
}

void CudaGraph::update(Node node, const KernelCall& call) {
  const KernelNode kernel{call.function,     call.grid,          call.block,
                          call.shared_bytes, arguments_of(call), nullptr};
  check(api().update_kernel(executable_, node, &kernel), "change a kernel of a graph");
}

void CudaGraph::replay(Stream stream) {
  check(api().launch_graph(executable_, stream), "launch a graph");
}

Event::Event() { check(api().create_event(&handle_, 0), "create an event"); }

Event::~Event() { api().destroy_event(handle_); }

void Event::record(Stream stream) { check(api().record_event(handle_, stream), "record an event"); }

void Event::wait() const { check(api().await_event(handle_), "wait for an event"); }

float Event::milliseconds_since(const Event& earlier) const {
  wait();
  float milliseconds = 0;
  check(api().elapsed(&milliseconds, earlier.handle_, handle_), "time an event");
  return milliseconds;
}

TensorMap map_tensor(const TiledTensor& tensor) {
  const auto& [data, sizes, byte_strides, box_rows] = tensor;
  HOTPASS_CHECK(api().encode_map, "TMA needs a driver for CUDA 12 or later");
  const std::array<uint32_t, 4> box{64, static_cast<uint32_t>(box_rows), 1, 1};
  const std::array<uint32_t, 4> steps{1, 1, 1, 1};
  TensorMap map{};
  const int result = api().encode_map(&map, kMapUint16, 4, data, sizes.data(), byte_strides.data(),
                                      box.data(), steps.data(), kMapNoInterleave, kMapSwizzle128,
                                      kMapPromote128, kMapFillZeros);
  if (result != 0)
    check(result, "map a tensor of sizes ", join(sizes), " and byte strides ", join(byte_strides));
  return map;
}

} // namespace hotpass::cuda
